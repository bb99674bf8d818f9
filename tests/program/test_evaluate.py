import tracemalloc

import numpy as np

from atomjit.program import build
from atomjit.program.evaluate import NUMPY, evaluate
from atomjit.program.graph import ATOMS, Counts
from atomjit.program.operators import Input


def test_matrices_chosen_by_row_are_not_copied_for_each_row():
    random = np.random.default_rng(0)
    matrices = random.normal(size=(3, 50, 64))
    inputs = {"x": random.normal(size=(200, 2, 50)), "index": random.integers(-3, 3, 200)}
    chosen = build.take(build.constant(matrices), Input("index")(shape=(ATOMS,), dtype="int64"))
    output = build.matmul(Input("x")(shape=(ATOMS, 2, 50)), chosen)
    tracemalloc.start()
    found = evaluate(output, NUMPY, Counts(200, 1, 1), inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, inputs["x"] @ matrices[inputs["index"]], atol=1e-12)
    assert peak < matrices[inputs["index"]].nbytes / 4
