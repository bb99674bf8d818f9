"""An edge's message as expressions. Each back end orders the steps its own way, and has them differentiated."""

from collections import defaultdict
from collections.abc import Callable

from atomjit.kernels.expressions import Expression, total
from atomjit.kernels.spec import Path, Term


def coupled_rows(
    path: Path, product: Callable[[int, int], Expression], coefficient: Callable[[Term], Expression]
) -> dict[int, Expression]:
    """Each row of a path's message, from `product(input row, harmonic)`. The radial weight may go on either side."""
    parts = defaultdict(list)
    for term in path.terms:
        parts[term.row_out].append(product(term.row_in, term.harmonic) * coefficient(term))
    return {row: total(iter(terms)) for row, terms in parts.items()}
