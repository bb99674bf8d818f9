"""C source for a sparse polynomial in the rows of an atom's blocks, and for its gradient."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from atomjit.kernels.expressions import Expression, Totals, c_statements, horner, pull_back, total
from atomjit.kernels.spec import Monomial


def _parts(monomials: Sequence[Monomial], variables: Sequence[Expression]) -> Iterator[tuple[int, Expression]]:
    """Small parts of each output row. Each is made only when it is asked for, so that few values are alive at once."""
    for row, group in groupby(enumerate(monomials), key=lambda item: item[1][0]):
        terms = [
            (tuple(variables[k] for k in factors), Expression(f"AT(w + {n} * LANES)")) for n, (_, factors) in group
        ]
        yield from ((row, part) for part in horner(terms))


def values(monomials: Sequence[Monomial], xs: Sequence[str], outputs: Sequence[str]) -> Iterator[str]:
    """`xs` and `outputs` are the places of the rows, and `w` points at the coefficients. The outputs are added to."""
    yield from (f"V x{k} = {x};" for k, x in enumerate(xs))
    for row, parts in groupby(_parts(monomials, [Expression(f"x{k}") for k in range(len(xs))]), lambda item: item[0]):
        yield from ("{", *c_statements({f"{outputs[row]} +=": total(part for _, part in parts)}), "}")


def gradients(monomials: Sequence[Monomial], xs: Sequence[str], gs: Sequence[str], dxs: Sequence[str]) -> Iterator[str]:
    """Adds to `dxs`, from the outputs' gradients `gs`."""
    variables = [Expression(f"x{k}") for k in range(len(xs))]
    totals: Totals = dict.fromkeys(variables)
    for row, part in _parts(monomials, variables):
        pull_back(part, Expression(gs[row]), totals)
    yield from (f"V x{k} = {x};" for k, x in enumerate(xs))
    yield from c_statements({f"{dx} +=": share for dx, share in zip(dxs, totals.values(), strict=True) if share})
