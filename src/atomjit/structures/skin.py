"""The one test of whether a neighbour list may be used again."""

from typing import Any


def within_skin(
    farthest: Any, least_stretch: Any, cutoff: float, skin: float, angle_cutoff: float | None = None
) -> Any:
    """Whether a list still holds every pair inside each cutoff. For numbers or arrays; NaN gives False.

    `farthest` is an atom's longest move besides that with the cell, and `least_stretch` the least factor by which the
    cell has scaled any length. A list without a skin is for a model that sees every edge, so it never serves twice.
    """
    held = (2 * farthest <= least_stretch * (cutoff + skin) - cutoff) & (skin > 0)
    # A stretch makes less room at a shorter cutoff.
    return held & within_skin(farthest, least_stretch, angle_cutoff, skin) if angle_cutoff else held
