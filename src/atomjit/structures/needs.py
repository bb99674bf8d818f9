"""What a model reads besides atoms and edges. Nothing else is built for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Needs:
    angle_cutoff: float | None = None  # Å; triplets are listed within it
    reverse: bool = False
    slots: bool = False
    charge: bool = False
    spin: bool = False

    @property
    def edge_numbers(self) -> bool:
        """Whether it refers to edges by their places in the list."""
        return self.reverse or self.slots or self.angle_cutoff is not None


NOTHING_MORE = Needs()
