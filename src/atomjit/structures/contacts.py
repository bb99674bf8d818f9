"""Atoms too close for any model to be trusted. Models have holes there, of up to billions of eV."""

import numpy as np
from ase.data import covalent_radii

from atomjit.structures.graph import Graph
from atomjit.structures.validation import OVERLAP, overlap_error, symbol

# Å, by atomic number. A pair closer than the sum of its two is warned of: H-H at 0.52 Å, Li-Cl at 1.1, K-K at 1.7.
# H₂ has 0.74 and potassium near 500 GPa has 2.0, while SevenNet-0's dimers turn attractive at about these sums.
CORE_RADII = 0.15 + 0.35 * covalent_radii


def close_contact(graph: Graph, positions: np.ndarray, cell: np.ndarray) -> str | None:
    """The warning for the worst pair, if any is too close. Raises a StructureError if two atoms overlap."""
    distances = np.linalg.norm(graph.vectors(positions, cell), axis=1)
    if distances.min(initial=np.inf) < OVERLAP:
        edge = distances.argmin()
        raise overlap_error(graph.numbers, graph.senders[edge], graph.receivers[edge], distances[edge])
    radii = CORE_RADII[graph.numbers]
    limits = np.minimum(radii[graph.senders] + radii[graph.receivers], graph.cutoff)
    if not (distances < limits).any():
        return None
    edge = (distances / limits).argmin()
    first, second = (f"{k} ({symbol(graph.numbers[k])})" for k in sorted((graph.senders[edge], graph.receivers[edge])))
    return (
        f"Atoms {first} and {second} are only {distances[edge]:.2f} Å apart, periodic images included. Closer than "
        f"{limits[edge]:.2f} Å, results for this pair can be nonsense, such as a very low energy. Remove a duplicate, "
        "check the units, or reject the move."
    )
