"""What a model reads besides atoms and edges. Nothing else is built for it."""

from dataclasses import dataclass

CHARGES, SPINS = (-100, 100), (1, 100)  # the tables of published models end here at the latest


@dataclass(frozen=True)
class Needs:
    angle_cutoff: float | None = None  # Å; triplets are listed within it
    reverse: bool = False
    slots: bool = False
    charge: bool = False
    spin: bool = False
    charges: tuple[int, int] = CHARGES  # the least and the most that it takes
    spins: tuple[int, int] = SPINS
    most_neighbours: int | None = None  # past this, its authors' code would drop some of an atom's edges
    no_lone_atom: bool = False  # its authors' code does not run it on one atom with no periodic axis

    @property
    def edge_numbers(self) -> bool:
        """Whether it refers to edges by their places in the list."""
        return self.reverse or self.slots or self.angle_cutoff is not None


NOTHING_MORE = Needs()
