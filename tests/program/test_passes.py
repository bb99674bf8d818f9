"""The passes must keep a graph's value, whatever the graph."""

from pathlib import Path

import numpy as np
import pytest
from graphs import NUMBERS, random_energies, random_inputs
from hypothesis import given, settings
from hypothesis import strategies as st

from atomjit.potential.potential import engine_of
from atomjit.program import build
from atomjit.program import operators as ops
from atomjit.program.domains import Reads
from atomjit.program.evaluate import NUMPY, evaluate
from atomjit.program.graph import ATOMS, FLOAT, Counts, Formula, ordered, resolve
from atomjit.program.listing import verify
from atomjit.program.optimise import optimise
from atomjit.program.passes.elements import split_offsets, tabulate_elements
from atomjit.program.passes.hoisting import hoist
from atomjit.program.passes.layout import choose_layouts
from atomjit.program.passes.lines import into_lines
from atomjit.program.passes.simplify import simplify
from atomjit.program.plan import Fusion
from atomjit.program.storage import load_program

WIDTH = 12
COUNTS = Counts(5, 7, 2)


def per_atom(factor):
    return Formula(((factor, (1, 0, 0)),))


def random_layer(random, x, other):
    """One step from [atoms, WIDTH] to [atoms, WIDTH], in the ways that e3nn's generated code takes them."""
    rows = int(random.choice([1, 2, 3, 4]))
    channels, cut = WIDTH // rows, int(random.integers(1, WIDTH))
    grid = build.reshape(x, (ATOMS, rows, channels))

    def numbers(*shape):
        return build.constant(random.normal(size=shape) * (random.random(shape) > 0.2))

    choices = [
        lambda: build.transpose(grid, (0, 2, 1)),
        lambda: build.transpose(build.apply("sin", build.transpose(grid, (2, 0, 1))), (1, 2, 0)),
        lambda: build.transpose(build.reshape(x, (WIDTH, ATOMS)), (1, 0)),  # scrambles the atoms
        lambda: build.concat([build.section(x, 1, cut, WIDTH - cut), build.section(other, 1, 0, cut)], 1),
        lambda: build.update(x, build.section(other, 1, 3, 4), 1, 1, 2),
        lambda: build.update(build.full(x.shape, 0.0), build.section(x, 1, 0, cut), 1, 0),
        lambda: build.take(x, build.constant(random.integers(WIDTH, size=WIDTH)), 1),
        lambda: build.matmul(build.reshape(x, (per_atom(rows), channels)), numbers(channels, channels)),
        lambda: build.matmul(numbers(rows, rows), grid),
        lambda: build.apply(str(random.choice(["add", "subtract", "multiply"])), x, other),
        lambda: build.apply(str(random.choice(["add", "subtract", "multiply"])), numbers(channels), grid),
        lambda: build.apply("divide", build.apply("negative", x), 3.0),
        lambda: build.apply("multiply", grid, build.apply("sigmoid", build.section(grid, 1, 0, 1))),
        lambda: build.apply("multiply", build.section(grid, 2, 0, 1), build.section(grid, 1, 0, 1)),
        lambda: build.apply("add", grid, build.reduce(str(random.choice(["sum", "mean", "max"])), grid, (1,))),
        lambda: build.apply("add", grid, build.reduce("sum", grid, (0, 2) if rows == 2 else (1, 2))),
        lambda: build.broadcast(build.section(grid, 2, 1, 1), grid.shape),
    ]
    return build.reshape(choices[random.integers(len(choices))](), (ATOMS, WIDTH))


@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_choosing_layouts_keeps_the_value(seed):
    random = np.random.default_rng(seed)
    nodes = [ops.Input("x")(shape=(ATOMS, WIDTH))]
    for _ in range(7):
        nodes.append(random_layer(random, nodes[-1], nodes[random.integers(len(nodes))]))
    inputs = {"x": random.normal(size=(COUNTS.atoms, WIDTH))}
    optimised = simplify(choose_layouts(simplify(nodes[-1])))
    verify(optimised)
    found, expected = (evaluate(node, NUMPY, COUNTS, inputs) for node in (optimised, nodes[-1]))
    assert found.shape == tuple(resolve(dim, COUNTS) for dim in optimised.shape)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_taking_tensors_apart_into_lines_keeps_the_value(seed):
    output, inputs = random_energies(seed, steps=3), random_inputs(np.random.default_rng(seed), 5, 13)
    optimised = simplify(hoist(simplify(into_lines(simplify(output), NUMBERS))))
    verify(optimised)
    found, expected = (evaluate(node, NUMPY, Counts.of(inputs), inputs) for node in (optimised, output))
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_no_layout_change_is_left_in_a_real_model(potential):
    nodes = ordered(engine_of(potential).network.output)
    assert not {ops.Transpose, ops.Concat, ops.Update, ops.Scatter, ops.Product} & {type(node.op) for node in nodes}


@pytest.mark.parametrize("by_composition", [False, True])
def test_only_what_depends_on_an_atoms_own_element_is_tabulated(by_composition):
    z = build.cast(ops.Input("z")(shape=(ATOMS,), dtype="int64"), FLOAT)
    offset = build.apply("sin", build.apply("subtract", z, build.reduce("mean", z, (0,))) if by_composition else z)
    output = build.apply("add", ops.Input("x")(shape=(ATOMS,)), offset)
    rest, offsets = split_offsets(output, (1, 8, 14))
    assert offsets.any() != by_composition
    inputs = {"z": np.array([8, 8, 1, 14, 8]), "x": np.arange(5.0)}
    found = evaluate(tabulate_elements(rest, (1, 8, 14)), NUMPY, COUNTS, inputs) + offsets[inputs["z"]]
    np.testing.assert_allclose(found, evaluate(output, NUMPY, COUNTS, inputs), rtol=1e-14)


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_what_is_proved_to_depend_on_the_element_alone_does(seed):
    random = np.random.default_rng(seed)
    z = ops.Input("z")(shape=(ATOMS,), dtype="int64")
    nodes = [build.take(build.constant(random.normal(size=(9, WIDTH))), z)]
    for _ in range(4):
        nodes.append(random_layer(random, nodes[-1], nodes[random.integers(len(nodes))]))
    output, numbers = nodes[-1], np.array([3, 1, 8, 3, 5])
    together = evaluate(output, NUMPY, COUNTS, {"z": numbers})
    alone = np.vstack([evaluate(output, NUMPY, Counts(1, 1, 1), {"z": numbers[[k]]}) for k in range(5)])
    atoms_meet = any(node.shape == (WIDTH, ATOMS) or node.op == ops.Reduce("sum", (0, 2)) for node in ordered(output))
    if output.domain.reads in Reads.ELEMENT:
        np.testing.assert_allclose(together, alone, rtol=1e-9, atol=1e-9)
    else:
        assert atoms_meet, "everything else here acts on each atom alone, and must be seen to"


def test_published_models_are_proved_to_be_paddable(potential):
    assert engine_of(potential).program.output.domain.reads == Reads.ELEMENT | Reads.VECTOR | Reads.STRUCTURE


def test_one_switch_prints_the_graph_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("ATOMJIT_PRINT_PASSES", "1")
    optimise(load_program(Path(__file__).parents[1] / "fixtures" / "format-1.atomjit"), Fusion(rows=True))
    stages = dict(part.split("\n", 1) for part in capsys.readouterr().err.split(" after ")[1:])
    assert list(stages) == ["simplify", "elements", "convolutions", "layout", "lines", "hoisting", "grouping"]
    assert ["Product(" in text for text in stages.values()] == [True, True] + [False] * 5
    assert "float[edges, 3]  edge <- vector" in stages["layout"]
