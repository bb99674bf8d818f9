"""A model's spherical harmonics as polynomials, read from the model so that no convention is assumed."""

from collections.abc import Callable

import numpy as np

from atomjit.kernels.spec import Array, Polynomial

_HIGHEST_DEGREE = 6
_SAMPLES = 200


def fit_polynomials(harmonics: Callable[[np.ndarray], np.ndarray], cutoff: float) -> tuple[Polynomial, ...] | None:
    """Homogeneous polynomials of the unit vector that equal `harmonics` ([n, 3] to [n, width]), if there are any."""
    random = np.random.default_rng(0)
    units = random.normal(size=(_SAMPLES, 3))
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    values = harmonics(units * np.linspace(0.02, 0.999, _SAMPLES)[:, None] * cutoff)
    if not np.isfinite(values).all():
        return None
    found: dict[int, Polynomial] = {}
    for degree in range(_HIGHEST_DEGREE + 1):
        powers = [(i, j, degree - i - j) for i in range(degree + 1) for j in range(degree + 1 - i)]
        basis = np.prod(units[:, None] ** np.array(powers), axis=2)
        fits = np.linalg.lstsq(basis, values)[0]
        size = np.abs(values).max(axis=0)
        for column in np.flatnonzero(np.abs(basis @ fits - values).max(axis=0) <= 2e-7 * size).tolist():
            terms = zip(powers, fits[:, column], strict=True)
            # Rounding keeps the generated source, and so its cache entry, the same on every machine.
            found.setdefault(column, tuple((p, float(f"{c:.9g}")) for p, c in terms if abs(c) > 1e-7 * size[column]))
    return tuple(found[column] for column in range(values.shape[1])) if len(found) == values.shape[1] else None


def derivative(terms: Polynomial, axis: int) -> Polynomial:
    lowered = (((i - (axis == 0), j - (axis == 1), k - (axis == 2)), c * (i, j, k)[axis]) for (i, j, k), c in terms)
    return tuple(term for term in lowered if term[1])


def is_constant(terms: Polynomial) -> bool:
    return not any(any(powers) for powers, _ in terms)


def evaluate(terms: Polynomial, x: Array, y: Array, z: Array) -> Array:
    return sum((c * x**i * y**j * z**k for (i, j, k), c in terms), start=0 * x)
