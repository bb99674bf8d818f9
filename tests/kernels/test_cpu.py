"""The generated kernels against the XLA back end, on random irreps, with each compiler and vector width."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import ase.io
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ase.build import bulk

from atomjit.kernels import harmonics, xla
from atomjit.kernels.cpu import atomwise, convolution
from atomjit.kernels.spec import (
    Apply,
    Atomwise,
    Block,
    Edges,
    Fixed,
    Given,
    Linear,
    Monomials,
    Part,
    Path,
    Spec,
    Step,
    Term,
)
from atomjit.kernels.table import CPU_DEGREE, Accuracy, tabulate
from atomjit.support.errors import ModelError

POLYNOMIALS = (
    (((0, 0, 0), 2.0),),
    (((1, 0, 0), 1.0),),
    (((0, 1, 0), -2.0),),
    *((((i, j, 3 - i - j), 1.0), ((1, 1, 1), 0.5)) for i in range(3) for j in range(2)),
)


def random_convolution(seed):
    random = np.random.default_rng(seed)
    inputs, outputs = (Block(1, 40), Block(3, 7), Block(2, 32)), (Block(1, 3), Block(5, 33))
    paths, column = [], 0
    for source, target in (0, 0), (0, 1), (1, 1), (1, 1), (2, 0):
        shape = inputs[source].rows, len(POLYNOMIALS), outputs[target].rows
        places = random.permutation(np.argwhere(np.ones(shape)))[:7].tolist()
        paths.append(Path(source, target, column, tuple(Term(*place, random.normal()) for place in places)))
        column += inputs[source].channels
    # As with the harmonic of degree 0, which has code of its own.
    paths.append(Path(1, 1, column, tuple(Term(row, 0, row + 1, 0.5) for row in range(3))))
    column += inputs[1].channels
    mixing = [random.normal(size=(inputs[p.source].channels, outputs[p.target].channels)) for p in paths]
    return Spec(inputs, outputs, tuple(paths), len(POLYNOMIALS), column), mixing


def random_edges(random, atoms=1700):
    """Empty rows, a row longer than a segment, edges in the skin, padding, and enough for several waves of tiles."""
    degrees = random.integers(0, 50, atoms)
    degrees[[0, 9, -2, -1]], degrees[5] = 0, 170
    receivers = np.concatenate([np.repeat(np.arange(atoms), degrees), [atoms] * 9]).astype(np.int32)
    senders = random.integers(atoms, size=len(receivers)).astype(np.int32)
    senders[(random.random(len(senders)) < 0.1) | (receivers == atoms)] = atoms
    return Edges(senders, np.cumsum([0, *degrees]).astype(np.int32), receivers=receivers), senders < atoms


def assert_same_values_and_gradients(found, expected, operands, tolerance):
    def both(function):
        values, pull = jax.vjp(function, *operands)
        return values, pull([jnp.cos(jnp.arange(v.size, dtype=v.dtype)).reshape(v.shape) for v in values])

    for one, other in zip(
        *(jax.tree.leaves(jax.jit(both, static_argnums=0)(f)) for f in (found, expected)), strict=True
    ):
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max(), equal_nan=False)


def test_tabulated_convolution_matches_xla(toolchains):
    (spec, mixing), random = random_convolution(0), np.random.default_rng(0)
    edges, real = random_edges(random)
    frequencies = random.uniform(0.5, 3, spec.columns).astype(np.float32)
    table = tabulate(lambda r: np.sin(r[:, None] * frequencies), 5.0, Accuracy(CPU_DEGREE))
    tabulated = replace(spec, polynomials=POLYNOMIALS)
    fused, packed = convolution.bind(tabulated, "float32"), convolution.pack(tabulated, table, mixing, "float32")

    def plain(xs, vectors):
        r = jnp.linalg.norm(vectors, axis=1, keepdims=True)
        y = jnp.stack([harmonics.evaluate(terms, *(vectors / r).T) for terms in POLYNOMIALS], axis=1)
        w = jnp.sin(r * frequencies) * real[:, None]
        return xla.convolve(spec, xs, y, w, mixing, edges.senders, edges.receivers, "cpu")

    xs = [random.normal(size=(len(edges.rows), *block)).astype(np.float32) for block in spec.inputs]
    vectors = (random.uniform(0.3, 2.8, (len(real), 3)) * random.choice([-1, 1], (len(real), 3))).astype(np.float32)
    assert_same_values_and_gradients(lambda xs, v: fused(packed, xs, v, edges), plain, (xs, vectors), 2e-5)


def test_convolution_with_explicit_weights_matches_xla_in_float64():
    (spec, mixing), random = random_convolution(1), np.random.default_rng(1)
    edges, real = random_edges(random, atoms=40)
    fused, packed = convolution.bind(spec, "float64"), convolution.pack(spec, None, mixing, "float64")
    xs = [random.normal(size=(len(edges.rows), *block)) for block in spec.inputs]
    y, w = (random.normal(size=(len(real), width)) for width in (spec.harmonics, spec.columns))
    with jax.enable_x64():
        assert_same_values_and_gradients(
            lambda xs, y, w: fused(packed, xs, (y, w), edges),
            lambda xs, y, w: xla.convolve(
                spec, xs, y, w * real[:, None], mixing, edges.senders, edges.receivers, "cpu"
            ),
            (xs, y, w),
            1e-13,
        )


def test_per_atom_layers_match_jax(toolchains):
    random = np.random.default_rng(0)
    first, second, shift = (random.normal(size=shape).astype(np.float32) for shape in ((32, 64), (32, 32), (1, 64)))
    steps = (
        Step(Given(), (), Block(3, 32)),
        Step(Given(varies=False), (), Block(1, 5)),
        Step(Linear(), (0,), Block(3, 64)),
        Step(Fixed(), (), Block(1, 64)),
        Step(Apply("subtract"), (3, 2), Block(3, 64)),
        Step(Apply("square"), (4,), Block(3, 64)),
        Step(Apply("sum"), (5,), Block(1, 1)),
        Step(Apply("sqrt"), (6,), Block(1, 1)),
        Step(Apply("divide"), (4, 7), Block(3, 64)),
        Step(Part(0, 16), (8,), Block(3, 32)),
        Step(Part(2, 1), (4,), Block(1, 32)),
        Step(Apply("sigmoid"), (10,), Block(1, 32)),
        Step(Apply("multiply"), (9, 11), Block(3, 32)),
        Step(Linear(), (9,), Block(3, 32)),
        Step(Apply("add"), (12, 13), Block(3, 32)),
        Step(Part(0, 2), (14,), Block(3, 5)),
        Step(Apply("multiply"), (15, 1), Block(3, 5)),
        Step(Apply("tanh"), (16,), Block(3, 5)),
        Step(Apply("sum"), (17,), Block(1, 5)),
        Step(Apply("sum"), (14,), Block(3, 1)),
    )
    spec, real = Atomwise(steps, (9, 14, 18, 19)), 83
    fused, packed = atomwise.bind(spec), atomwise.pack(spec, [first[None], shift[None], second[None]])
    fixed = random.normal(size=(90, 1, 5)).astype(np.float32)

    def plain(x):
        a = shift - x @ first
        b = (a / jnp.sqrt((a**2).sum((1, 2), keepdims=True)))[..., 16:48]
        c = b * jax.nn.sigmoid(a[:, 2:, 1:33]) + b @ second
        outputs = b, c, jnp.tanh(c[..., 2:7] * fixed).sum(1, keepdims=True), c.sum(2, keepdims=True)
        return [output.at[real:].set(0) for output in outputs]

    x = (random.normal(size=(90, 3, 32)) * np.geomspace(0.1, 30, 90)[:, None, None]).astype(np.float32)
    assert_same_values_and_gradients(
        lambda x: fused(packed, np.zeros(90, np.int32), [x, fixed], np.int32(real)), plain, (x,), 1e-5
    )


def test_polynomials_and_weights_by_element_match_jax(toolchains):
    random = np.random.default_rng(0)
    draws = ((random.integers(3), random.integers(4, size=random.integers(1, 5))) for _ in range(60))
    monomials = tuple(sorted({(int(row), tuple(sorted(factors.tolist()))) for row, factors in draws}))
    shapes = (3, 32, 32), (3, 1, 32), (3, len(monomials), 32)
    matrices, scales, coefficients = (random.normal(size=shape).astype(np.float32) for shape in shapes)
    steps = (
        Step(Given(), (), Block(3, 32)),
        Step(Linear(3), (0,), Block(3, 32)),
        Step(Part(1, 0), (0,), Block(1, 32)),
        Step(Fixed(3), (), Block(1, 32)),
        Step(Apply("multiply"), (2, 3), Block(1, 32)),
        Step(Monomials(3, monomials), (4, 1), Block(3, 32)),
    )
    spec, species = Atomwise(steps, (5,)), random.choice(3, 90, p=[0.7, 0.2, 0.1]).astype(np.int32)
    fused, packed = atomwise.bind(spec), atomwise.pack(spec, [matrices, scales, coefficients])

    def plain(x):
        variables = jnp.concatenate([x[:, 1:2] * scales[species], x @ matrices[species]], axis=1)
        rows = [0, 0, 0]
        for k, (row, factors) in enumerate(monomials):
            rows[row] += coefficients[species, k] * math.prod(variables[:, factor] for factor in factors)
        return [jnp.stack(rows, axis=1)]

    x = 0.2 * random.normal(size=(90, 3, 32)).astype(np.float32)
    assert_same_values_and_gradients(lambda x: fused(packed, species, [x], np.int32(90)), plain, (x,), 1e-5)


def test_tanh_is_accurate_relative_to_its_value():
    steps = Step(Given(), (), Block(1, 32)), Step(Linear(), (0,), Block(1, 32)), Step(Apply("tanh"), (1,), Block(1, 32))
    spec, x = Atomwise(steps, (2,)), np.geomspace(1e-12, 200, 3200, dtype=np.float32).reshape(100, 1, 32)
    packed, x = atomwise.pack(spec, [np.eye(32)[None]]), x * np.float32([1, -1] * 16)
    (found,) = atomwise.bind(spec)(packed, np.zeros(100, np.int32), [x], np.int32(100))
    np.testing.assert_allclose(found, np.tanh(x.astype(float)), rtol=6e-7)


def test_results_repeat_exactly(sevennet):
    atoms = bulk("Si", cubic=True).repeat(2)
    atoms.rattle(0.1)
    assert len({sevennet.predict([atoms])[0].forces.tobytes() for _ in range(10)}) == 1


def test_many_threads_give_the_same_forces(sevennet, tmp_path):
    atoms = bulk("Si", cubic=True).repeat(7)  # enough edges for the tiles to shrink
    atoms.rattle(0.1)
    atoms.write(tmp_path / "atoms.traj")
    script = (
        "import ase.io, atomjit; atoms = ase.io.read('atoms.traj'); atoms.calc = atomjit.JaxCalculator('sevennet-0');"
        "atoms.get_forces(); atoms.write('done.traj')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PJRT_NPROC": "64"}, check=True)
    found = ase.io.read(tmp_path / "done.traj").get_forces()
    np.testing.assert_allclose(found, sevennet.predict([atoms])[0].forces, rtol=0, atol=2e-5)


def test_a_missing_compiler_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", f"{sys.executable}-absent")
    monkeypatch.setenv("ATOMJIT_CACHE", str(tmp_path))
    with pytest.raises(ModelError, match=r'needs a C compiler.*pip install "atomjit\[compiler\]"'):
        convolution.bind(random_convolution(2)[0], "float32")
