"""A drawing of a structure with its forces."""

import io
import itertools

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, covalent_radii
from ase.data.colors import jmol_colors
from ase.utils import rotate
from matplotlib.collections import EllipseCollection, LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

_VIEW = rotate("-72x,-18y,-6z")
_LONGEST_ARROW = 2.0  # Å
# Arrows are scaled to the largest force, but no further than this, so that rounding noise does not look like a force.
_SMALLEST_FULL_SCALE = 0.05  # eV/Å


def draw(atoms: Atoms, forces: np.ndarray) -> bytes:
    """A PNG. Collections keep it quick for many atoms, where ASE's plot makes one artist for each."""
    points = atoms.positions @ _VIEW
    back_to_front = np.argsort(points[:, 2])
    numbers, centres = atoms.numbers[back_to_front], points[back_to_front, :2]
    full_scale = max(float(np.linalg.norm(forces, axis=1).max()), _SMALLEST_FULL_SCALE)
    arrows = (forces @ _VIEW)[back_to_front, :2] * _LONGEST_ARROW / full_scale
    edges = _cell_edges(atoms.cell.array) @ _VIEW[:, :2]
    diameters = covalent_radii[numbers] * 0.8 + 0.2

    figure = Figure(figsize=(6, 5), dpi=130, layout="constrained")
    axes = figure.add_subplot(aspect="equal")
    axes.set_axis_off()
    axes.add_collection(LineCollection(list(edges), colors="0.6", linewidths=0.8, zorder=0))
    axes.add_collection(
        EllipseCollection(
            diameters,
            diameters,
            0,
            units="xy",
            offsets=centres,
            offset_transform=axes.transData,
            facecolors=_colours(numbers),
            edgecolors="0.2",
            linewidths=0.5,
        )
    )
    axes.quiver(*centres.T, *arrows.T, angles="xy", scale_units="xy", scale=1, width=0.005, minlength=0, zorder=3)
    shown = np.concatenate([centres, centres + arrows, edges.reshape(-1, 2)])
    low, high = shown.min(axis=0) - 1.2, shown.max(axis=0) + 1.2
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    figure.legend(
        handles=[_legend_entry(symbol) for symbol in sorted(atoms.symbols.species())],
        title=f"An arrow of {_LONGEST_ARROW:g} Å is {full_scale:.3g} eV/Å",
        loc="outside lower center",
        ncols=8,
        frameon=False,
        handletextpad=0.1,
        columnspacing=0.8,
    )
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


def _colours(numbers: np.ndarray) -> np.ndarray:
    return jmol_colors[np.minimum(numbers, len(jmol_colors) - 1)]  # Jmol's table ends at element 109


def _legend_entry(symbol: str) -> Line2D:
    colour = tuple(_colours(np.array(atomic_numbers[symbol])))
    return Line2D([], [], linestyle="", marker="o", markersize=10, color=colour, markeredgecolor="0.2", label=symbol)


def _cell_edges(cell: np.ndarray) -> np.ndarray:
    """[edges, 2 ends, 3] in Å; none without a cell."""
    corners = list(itertools.product((0, 1), repeat=3))
    pairs = [pair for pair in itertools.combinations(corners, 2) if np.abs(np.subtract(*pair)).sum() == 1]
    return np.array(pairs) @ cell if cell.any() else np.empty((0, 2, 3))
