"""What each family's `build` returns, and the steps that the families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from ase.calculators.calculator import BaseCalculator
from ase.data import chemical_symbols

from atomjit.support.errors import ModelError


@dataclass(frozen=True)
class BuiltModel:
    """The arguments of `convert`, and the calculator that the result must agree with."""

    module: torch.nn.Module
    cutoff: float  # Å
    elements: tuple[str, ...]
    calculator: Callable[[], BaseCalculator]  # makes the authors' own, for the same head
    angle_cutoff: float | None = None  # Å; for a module that reads triplets
    most_neighbours: int | None = None  # a structure with more for any atom is refused: the authors' code drops some
    no_lone_atom: bool = False  # one atom with no periodic axis is refused: the authors' code does not run the model
    notes: tuple[str, ...] = ()  # for the report


def symbols_of(numbers: Sequence[int]) -> tuple[str, ...]:
    """Without number 0, ASE's dummy "X", which fills the first row of some models' tables."""
    return tuple(chemical_symbols[number] for number in sorted(numbers) if number)


def species_table(numbers: Sequence[int]) -> torch.Tensor:
    """Each atomic number's position in `numbers`. Other elements are refused before they reach a model."""
    table = torch.zeros(len(chemical_symbols), dtype=torch.long)
    table[list(numbers)] = torch.arange(len(numbers))
    return table


def choose_head(model: str, heads: Sequence[str], head: str | None) -> int:
    """The position of `head` among a checkpoint's heads. It may be left out only where there is no choice."""
    if head in heads:
        return heads.index(head)
    if head is None and len(heads) <= 1:
        return 0
    if not heads:
        raise ModelError(f"{model} has no heads to choose from. Leave out head={head!r}.")
    problem = "has several heads" if head is None else f"has no head {head!r}"
    raise ModelError(f"{model} {problem}. Choose one with head= or --head: {', '.join(heads)}.")
