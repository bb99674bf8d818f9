"""Single points for a stream of structures."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from ase import Atoms

from atomjit.files.reading import Entry
from atomjit.structures.result import Result
from atomjit.support.errors import StructureError

if TYPE_CHECKING:
    from atomjit.potential.potential import Potential

Prediction = tuple[Entry, Atoms, Result] | tuple[Entry, None, StructureError]

_GROUP_ATOMS = 2048


def predict_entries(entries: Iterable[Entry], load_potential: Callable[[], "Potential"]) -> Iterator[Prediction]:
    """In order. The model is asked for only once a structure has been read, so a bad file is reported at once."""
    group: list[tuple[Entry, Atoms]] = []
    size = 0
    for entry in entries:
        try:
            atoms = entry.read()
        except StructureError as error:
            yield from _evaluate(group, load_potential)
            group, size = [], 0
            yield entry, None, error
            continue
        group.append((entry, atoms))
        size += len(atoms)
        if size >= _GROUP_ATOMS:
            yield from _evaluate(group, load_potential)
            group, size = [], 0
    yield from _evaluate(group, load_potential)


def _evaluate(group: list[tuple[Entry, Atoms]], load_potential: Callable[[], "Potential"]) -> Iterator[Prediction]:
    if not group:
        return
    potential = load_potential()  # before JAX is imported, since it may size the thread pool
    from atomjit.potential.potential import engine_of

    engine = engine_of(potential)
    graphs, refusals = [], {}
    for index, (_, atoms) in enumerate(group):
        try:
            graphs.append(engine.graph(atoms))
        except StructureError as error:
            refusals[index] = error
    results = iter(engine.evaluate(graphs) if graphs else [])
    for index, (entry, atoms) in enumerate(group):
        result = refusals[index] if index in refusals else next(results)
        yield (entry, None, result) if isinstance(result, StructureError) else (entry, atoms, result)
