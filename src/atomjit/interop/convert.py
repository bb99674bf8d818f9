"""PyTorch module in, proven potential out."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

from ase.data import atomic_numbers

from atomjit.potential.potential import Potential, build_potential
from atomjit.potential.settings import Settings
from atomjit.program.program import Program
from atomjit.support.errors import ConversionError
from atomjit.support.extras import require


def convert(
    module: Any,
    *,
    cutoff: float,
    elements: Iterable[str | int],
    forward: Callable | None = None,
    angle_cutoff: float | None = None,
    dtype: Any = "float32",
    kernel: str = "auto",
    device: Any = None,
) -> Potential:
    """Convert a PyTorch potential, and check the result against it. The module is left as it was.

    The module is called with a `torch_geometric.data.Data` that has `z`, `edge_index` (senders, receivers), `edge_vec`
    (sender minus receiver, Å), `batch`, `ptr` and `num_graphs`, and returns energies in eV, for each atom or for each
    structure. `forward(module, data)` adapts any other signature. `cutoff` is in Å; `elements` are the symbols or
    atomic numbers that the module was trained on.

    The module may also read `edge_reverse`, `charge` and `spin`; the dense `neighbour_edges`, `neighbour_mask` and
    `edge_slot`; and, given an `angle_cutoff` in Å, `triplet_index`. docs/inputs.md describes them.
    """
    Settings.parse(dtype, kernel, device)  # so that a misspelt option does not wait for the capture
    require("torch", "Converting a model", "torch", "torch_geometric")
    program = capture(
        module, cutoff=cutoff, elements=elements, forward=forward, angle_cutoff=angle_cutoff, from_user=True
    )
    return build_potential(program, dtype=dtype, kernel=kernel, device=device)


def capture(
    module: Any,
    *,
    cutoff: float,
    elements: Iterable[str | int],
    forward: Callable | None = None,
    angle_cutoff: float | None = None,
    name: str | None = None,
    from_user: bool = False,
) -> Program:
    """A module `from_user` gets a PyG `Data`, and is also run in float32, as no calculator of its authors' will."""
    if isinstance(cutoff, bool) or not isinstance(cutoff, Real | Integral) or not 0.5 <= float(cutoff) < math.inf:
        raise ConversionError(f"cutoff must be the model's radius in Å, at least 0.5, not {cutoff!r}.")
    if angle_cutoff is not None:
        given: Any = angle_cutoff
        if isinstance(given, bool) or not isinstance(given, Real) or not 0.5 <= float(given) <= float(cutoff):
            raise ConversionError(f"angle_cutoff must be in Å, from 0.5 up to the cutoff of {cutoff:g}, not {given!r}.")
        angle_cutoff = float(angle_cutoff)
    numbers, name = _atomic_numbers(elements), name or type(module).__name__
    with _undoing_import_effects():
        from atomjit.interop.pipeline import build_program
        from atomjit.interop.screening import UNNAMED_VECTORS

        program = build_program(module, forward, float(cutoff), angle_cutoff, numbers, name, from_user)
    if UNNAMED_VECTORS in program.notes:
        warnings.warn(f"{UNNAMED_VECTORS}.", stacklevel=3)
    return program


@contextmanager
def _undoing_import_effects() -> Iterator[None]:
    """Parts of torch that capture imports add warning filters, and write their default cache into the environment."""
    variable = "TORCHINDUCTOR_CACHE_DIR"
    was_set = variable in os.environ
    try:
        with warnings.catch_warnings():
            yield
    finally:
        if not was_set:
            os.environ.pop(variable, None)


def _atomic_numbers(elements: Iterable[Any]) -> tuple[int, ...]:
    listed = [] if isinstance(elements, str) else list(elements.tolist() if hasattr(elements, "tolist") else elements)
    numbers = [atomic_numbers.get(element) if isinstance(element, str) else element for element in listed]
    if not numbers or not all(isinstance(n, Integral) and 0 < int(n) < len(atomic_numbers) for n in numbers):
        raise ConversionError(f'elements must list symbols or atomic numbers, such as ["H", "O"], not {elements!r}.')
    return tuple(sorted({int(n) for n in numbers if n}))
