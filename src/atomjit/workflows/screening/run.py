"""From files to a database: relax whatever it does not hold yet."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ase import Atoms

from atomjit.files.reading import Entry
from atomjit.support.errors import StructureError
from atomjit.workflows.relaxation.outcome import Relaxation, failure
from atomjit.workflows.screening.database import Results
from atomjit.workflows.screening.matching import Matches, match
from atomjit.workflows.screening.records import MISSING_KEY, Origin, digest_of, revise

Inputs = Iterable[tuple[Entry, Atoms | StructureError]]
Key = tuple[str, Origin]  # the label for messages, and the origin
# Relaxes in this process or on a cluster, and reports at least every few seconds what has finished.
Relaxer = Callable[[Iterable[tuple[Any, Atoms]]], Iterator[list[tuple[Any, Relaxation]]]]


@dataclass(frozen=True)
class Progress:
    """One input, settled."""

    label: str
    converged: bool
    error: str | None
    warnings: tuple[str, ...]
    resumed: bool  # by an earlier run


def survey(inputs: Inputs, results: Results) -> Matches:
    """Pair inputs with rows. It writes nothing, so a refusal leaves the database as it was."""
    if not (rows := results.stored()):
        return Matches({}, [])
    located = ((label, origin) for label, origin, _ in _locate(inputs, results))
    return match(rows, located, results.has_source, results.path)


def mark_orphans(matches: Matches, results: Results) -> Iterator[tuple[str, str]]:
    """The place where each missing input was, and what to tell of it."""
    for orphan in matches.orphans:
        if not orphan.missing:
            row = results.row(orphan.id)
            results.rewrite(row, row.key_value_pairs | {MISSING_KEY: True}, dict(row.data))
            results.commit_if_due()
        source, frame = orphan.origin.place
        yield (
            f"{source}, frame {frame}" if frame else source,
            f"this input is gone. Its row stays in {results.path.name}, marked {MISSING_KEY}=True.",
        )


def screen(
    inputs: Inputs, matches: Matches, results: Results, relaxer: Relaxer, report: Callable[[Progress], None]
) -> None:
    def record(key: Key, outcome: Relaxation) -> None:
        results.add(key[1], outcome, matches.row_ids.get(key[1].place))
        report(Progress(key[0], outcome.converged, outcome.error, outcome.warnings, resumed=False))

    def remaining() -> Iterator[tuple[Key, Atoms]]:
        for label, origin, atoms in _locate(inputs, results):
            row = results.row(matches.row_ids[origin.place]) if origin.place in matches.row_ids else None
            if isinstance(atoms, StructureError):
                record((label, origin), failure(Atoms(), str(atoms)))
            # One that failed before its first step is tried again: that is cheap, and its cause may be gone.
            elif row is None or row.data["digest"] != origin.digest or ("error" in row and not row["steps"]):
                yield (label, origin), atoms
            else:
                keys, data, changes = revise(row, origin, atoms, results.needs)
                if changes:
                    results.rewrite(row, keys, data)
                report(Progress(label, row["converged"], row.get("error"), (*data["warnings"], *changes), resumed=True))
            results.commit_if_due()

    for finished in relaxer(remaining()):
        for key, outcome in finished:
            record(key, outcome)
        results.commit_if_due()


def _locate(inputs: Inputs, results: Results) -> Iterator[tuple[str, Origin, Atoms | StructureError]]:
    source_of = lru_cache(maxsize=1)(results.source_of)
    for entry, atoms in inputs:
        digest = digest_of(atoms if isinstance(atoms, Atoms) else Atoms(), results.needs)
        yield entry.label, Origin(source_of(entry.path), entry.frame, digest), atoms
