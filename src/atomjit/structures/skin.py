"""The one test of whether a neighbour list may be used again."""

from typing import Any


def within_skin(farthest: Any, least_stretch: Any, cutoff: float, skin: float) -> Any:
    """Whether a list still holds every pair inside the cutoff. For numbers, or arrays of NumPy or JAX; NaN gives False.

    `farthest` is an atom's longest move besides that with the cell, and `least_stretch` the least factor by which the
    cell has scaled any length. A list without a skin is for a model that sees every edge, so it never serves twice.
    """
    return (2 * farthest <= least_stretch * (cutoff + skin) - cutoff) & (skin > 0)
