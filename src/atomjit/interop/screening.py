"""Whether a module is a potential at all: its energy owes nothing to chance, and its forces are the gradient."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from atomjit.interop import faults
from atomjit.interop.draws import Draws
from atomjit.support.errors import ConversionError

_ROUNDING = 1e-5  # of the largest gradient: constants that were stored in float32 make an invariance this inexact
_FORCE_MISMATCH = 1e-3
UNNAMED_VECTORS = (
    "The module also returns a vector for each atom, which was left out. If it predicts forces directly, this is "
    "another model: its forces are the energy's gradient"
)


class Screen:
    """A `forward` for the probes, which fixes random draws and notes what is wrong. `passed` gives the verdict."""

    def __init__(self, forward: Callable | None) -> None:
        self.forward = forward or (lambda module, data: module(data))
        self._adapted = forward is not None
        self.notes: list[str] = []
        self._has_draws = False
        self._problem: ConversionError | None = None
        self._started = False
        self._scale = 0.0  # the largest gradient so far, as a lone atom has none

    def passed(self) -> Callable:
        """The `forward` to capture."""
        if self._problem:
            raise self._problem
        return self._with_fixed_draws if self._has_draws else self.forward

    def _with_fixed_draws(self, module: torch.nn.Module, data: Any) -> Any:
        with Draws():
            return self.forward(module, data)

    def __call__(self, module: torch.nn.Module, data: Any) -> Any:
        returned: list[Any] = []
        # TorchScript's own method refuses hooks, but a call from Python still runs them.
        hook = torch.nn.Module.register_forward_hook(module, lambda _, inputs, result: returned.append(result))
        with Draws() as draws, hook:
            energies = self.forward(module, _copy(data))
        # Only on the first probe, an ordinary crystal: elsewhere the forces may be no more than rounding.
        first, self._started = not self._started, True
        if first and returned and _has_direct_forces(returned[-1], energies, data):
            if not (self._adapted and type(returned[-1]) in (tuple, list)):
                raise faults.direct_forces()
            self.notes.append(UNNAMED_VECTORS)  # they may as well be dipoles
        if isinstance(energies, Tensor) and draws.places:
            self._scale = max(self._scale, _largest(_gradient(energies, data)))
            self.notes += ["A random draw was fixed, as the probes' results do not depend on it"] * (
                not self._has_draws
            )
            self._has_draws = True
            with Draws(seed=len(data.z)):
                change = self.forward(module, _copy(data)) - energies
            if (
                max(_largest(change.sum()) / len(data.z), _largest(_gradient(change, data)))
                > _ROUNDING * self._scale + 1e-12
            ):
                self._problem = faults.refusal(map(faults.chance, draws.places))
        return energies


def _copy(data: Any) -> Any:
    """The module may change what it is given."""
    twin = copy.copy(data)
    for name, value in data.items() if hasattr(data, "items") else vars(data).items():
        if isinstance(value, Tensor):
            setattr(twin, name, value.clone())
    return twin


def _largest(values: Tensor) -> float:
    return float(values.detach().abs().max()) if values.numel() else 0.0


def _gradient(energies: Tensor, data: Any) -> Tensor:
    return torch.autograd.grad(energies.sum() + 0 * data.edge_vec.sum(), data.edge_vec, retain_graph=True)[0]


def _named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Those in what a module returned, each with the keys that lead to it."""
    if isinstance(value, Tensor):
        yield name.lower(), value
    elif hasattr(value, "items"):
        for key, item in value.items():
            yield from _named_tensors(item, f"{name}/{key}")
    elif hasattr(value, "_asdict"):
        yield from _named_tensors(value._asdict(), name)
    elif isinstance(value, tuple | list) and not name:
        pairs = zip(("energy", "forces"), value, strict=False)
        yield from ((key, item) for key, item in pairs if isinstance(item, Tensor))
    elif hasattr(value, "__dict__") and not name:
        yield from _named_tensors(vars(value))


def _has_direct_forces(returned: Any, energies: Any, data: Any) -> bool:
    """Whether the module itself gave forces, of which none are its energy's gradient, in any unit or sign."""
    tensors = dict(_named_tensors(returned))
    given = [x.detach() for name, x in tensors.items() if "force" in name and x.shape == (len(data.z), 3) and x.any()]
    totals = [x for x in (energies, *(x for name, x in tensors.items() if "energ" in name)) if isinstance(x, Tensor)]
    if not (given and totals):
        return False
    senders, receivers = data.edge_index
    for total in totals:
        pulls = _gradient(total, data)
        forces = pulls.new_zeros(len(data.z), 3).index_add(0, receivers, pulls).index_add(0, senders, -pulls)
        for other in given:
            unit = (other * forces).sum() / forces.square().sum()
            if (other - unit * forces).norm() <= _FORCE_MISMATCH * other.norm():
                return False
    return True
