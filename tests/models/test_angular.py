import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import eval_legendre

from atomjit.models.angular import LegendreSums


@given(st.lists(st.integers(0, 6), min_size=1, max_size=5), st.integers(0, 12), st.integers(0, 1000))
def test_sums_by_the_addition_theorem_equal_those_over_pairs_of_edges(degrees, edges, seed):
    random = np.random.default_rng(seed)
    directions, weights = random.normal(size=(edges, 3)), random.normal(size=(edges, len(degrees)))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    receivers = random.integers(3, size=edges)
    pairs = (receivers[:, None] == receivers) & ~np.eye(edges, dtype=bool)
    expected = np.einsum(
        "jk,jkc,kc->jc", pairs, eval_legendre(degrees, (directions @ directions.T)[..., None]), weights
    )
    sums = LegendreSums(degrees).double()
    found = sums(torch.tensor(weights), sums.angular(torch.tensor(directions)), torch.tensor(receivers), 3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)
