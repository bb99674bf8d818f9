"""Which stored row belongs to which input, after files or frames have been moved, added or removed."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from atomjit.support.errors import WorkflowError
from atomjit.workflows.screening.records import Origin

Place = tuple[str, int]  # source and frame


@dataclass(frozen=True, slots=True)
class Stored:
    id: int
    origin: Origin
    failed: bool
    missing: bool  # its input, by the time of an earlier run


@dataclass(frozen=True)
class Matches:
    row_ids: dict[Place, int]
    orphans: list[Stored]  # rows whose input is nowhere to be found


def match(
    rows: list[Stored], inputs: Iterable[tuple[str, Origin]], exists: Callable[[str], bool], database: Path
) -> Matches:
    """An input takes the row for its structure at its own place, or else one whose input has left its place."""
    unclaimed = {row.id: row for row in rows}
    by_origin = {row.origin: row for row in rows}
    row_ids: dict[Place, int] = {}
    sources, strangers = set(), []

    def claim(origin: Origin, row: Stored) -> None:
        row_ids[origin.place] = unclaimed.pop(row.id).id

    for label, origin in inputs:
        sources.add(origin.source)
        if origin in by_origin:
            claim(origin, by_origin[origin])
        else:
            strangers.append((label, origin))

    # A file that is still there, though not part of this run, keeps its rows.
    others = set(filter(exists, {row.origin.source for row in unclaimed.values()} - sources))
    unclaimed = {row.id: row for row in unclaimed.values() if row.origin.source not in others}
    by_digest = defaultdict(list)
    for row in reversed(unclaimed.values()):
        by_digest[row.origin.digest].append(row)
    for _, origin in strangers:
        if same := by_digest.get(origin.digest):
            claim(origin, same.pop())

    by_place = {row.origin.place: row for row in unclaimed.values() if not row.missing}
    for label, origin in strangers:
        if origin.place not in row_ids and (earlier := by_place.get(origin.place)):
            if not earlier.failed:
                raise WorkflowError(
                    f"{label} has changed since it was relaxed into {database}. Restore it, "
                    f"or delete its row (id={earlier.id}), or choose another output."
                )
            claim(origin, earlier)
    return Matches(row_ids, list(unclaimed.values()))
