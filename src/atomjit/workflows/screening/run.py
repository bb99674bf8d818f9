"""From files to a database: relax whatever it does not hold yet."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ase import Atoms

from atomjit.files.reading import Entry
from atomjit.support.errors import StructureError, WorkflowError
from atomjit.workflows.relaxation.outcome import Relaxation, failure
from atomjit.workflows.screening.database import Results
from atomjit.workflows.screening.records import Origin, digest_of

Key = tuple[str, Origin]  # the label for messages, and the origin
# Relaxes in this process or on a cluster, and reports at least every few seconds what has finished.
Relaxer = Callable[[Iterable[tuple[Any, Atoms]]], Iterator[list[tuple[Any, Relaxation]]]]


@dataclass(frozen=True)
class Progress:
    """One input, settled."""

    label: str
    converged: bool
    error: str | None
    resumed: bool  # by an earlier run


def screen(entries: Iterable[Entry], results: Results, relaxer: Relaxer, report: Callable[[Progress], None]) -> None:
    def record(key: Key, outcome: Relaxation) -> None:
        results.add(key[1], outcome)
        report(Progress(key[0], outcome.converged, outcome.error, resumed=False))

    def remaining() -> Iterator[tuple[Key, Atoms]]:
        source_of = lru_cache(maxsize=1)(results.source_of)
        for entry in entries:
            try:
                atoms, error = entry.read(), None
            except StructureError as unreadable:
                atoms, error = Atoms(), str(unreadable)
            origin = Origin(source_of(entry.path), entry.frame, digest_of(atoms))
            row = results.find(origin.source, origin.frame)
            if row is not None and "error" not in row:
                if row.data["digest"] != origin.digest:
                    raise WorkflowError(
                        f"{entry.label} has changed since it was relaxed into {results.path}. Restore it, "
                        f"or delete its row (id={row.id}), or choose another output."
                    )
                report(Progress(entry.label, row["converged"], None, resumed=True))
            elif error is not None:
                record((entry.label, origin), failure(atoms, error))
                results.commit_if_due()
            elif row is not None and row.data["digest"] == origin.digest and row["steps"]:
                # One that failed before its first step is tried again: that is cheap, and its cause may be gone.
                report(Progress(entry.label, False, row["error"], resumed=True))
            else:
                yield (entry.label, origin), atoms

    for finished in relaxer(remaining()):
        for key, outcome in finished:
            record(key, outcome)
        results.commit_if_due()
