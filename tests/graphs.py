"""Random graphs of the kind that message-passing models are captured as."""

import numpy as np

from atomjit.program import build
from atomjit.program import operators as ops
from atomjit.program.graph import ATOMS, EDGES, FLOAT, Formula
from atomjit.program.passes.elements import species_node

NUMBERS = (1, 8, 14)
VECTORS = ops.Input("edge_vec")(shape=(EDGES, 3))
_INDEX = ops.Input("edge_index")(shape=(2, EDGES), dtype="int64")
ENDS = [build.reshape(build.section(_INDEX, 0, k, 1), (EDGES,)) for k in range(2)]


def random_step(random, x, other):
    """From [rows, width] to the same, with values that stay near one."""
    count, width = x.shape
    rows = int(random.choice([n for n in (1, 2, 3, 4, 8, 9, 16) if width % n == 0]))
    channels, cut = width // rows, int(random.integers(1, width))
    grid, second = (build.reshape(node, (count, rows, channels)) for node in (x, other))
    apply, turned = build.apply, build.transpose(grid, (0, 2, 1))

    def numbers(*shape):
        return build.constant(random.normal(size=shape) * (random.random(shape) > random.choice([0, 0.2, 0.8])))

    def matrix(*shape):
        return apply("multiply", numbers(*shape), shape[-2] ** -0.5)

    def one_of(*names):
        return str(random.choice(names))

    def by_element():
        table = build.constant(random.normal(size=(len(NUMBERS), channels, channels)) / channels**0.5)
        return build.matmul(grid, build.take(table, species_node(NUMBERS))) if count == ATOMS else x

    def through_edges():
        ends = [ENDS[k] for k in random.permutation(2)]
        if count == EDGES:
            summed = build.scatter("add", build.full((ATOMS, rows, channels), 0.0), ends[0], grid)
            return apply("multiply", build.take(summed, ends[1]), 0.2)
        messages = apply(
            "multiply", build.take(grid, ends[0]), build.reshape(build.section(VECTORS, 1, 1, 1), (EDGES, 1, 1))
        )
        return build.scatter("add", second, ends[1], apply("multiply", messages, 0.1))

    def gathered_product():
        if count == ATOMS:
            return x
        atoms = build.scatter("add", build.full((ATOMS, width), 0.0), ENDS[1], apply("multiply", x, 0.2))
        joined = build.concat([apply("subtract", *(build.take(atoms, end) for end in ENDS)), other], 1)
        return build.matmul(apply("multiply", joined, build.section(x, 1, 0, 1)), matrix(2 * width, width))

    def narrow():
        middle = int(random.choice([1, 3, 11]))
        return build.matmul(apply("tanh", build.matmul(x, matrix(width, middle))), matrix(middle, width))

    def normalised():
        size = build.reduce("mean", apply("power", grid, 2), [(1,), (2,), (1, 2)][random.integers(3)])
        return apply("multiply", grid, apply("power", apply("add", size, 0.5), float(random.choice([-0.5, -1, -0.3]))))

    def masked():
        chosen = apply("bitwise_and", apply("greater", x, -0.517), apply("invert", apply("less", other, -0.731)))
        return apply("add", apply("where", chosen, x, other), build.cast(chosen, FLOAT))

    choices = [
        by_element,
        through_edges,
        gathered_product,
        narrow,
        normalised,
        masked,
        lambda: turned,
        lambda: build.transpose(apply("sin", build.transpose(grid, (2, 0, 1))), (1, 2, 0)),
        lambda: build.concat([build.section(x, 1, cut, width - cut), build.section(other, 1, 0, cut)], 1),
        lambda: build.update(x, build.section(other, 1, 3, 4), 1, 1, 2),
        lambda: build.update(build.full(x.shape, 0.0), build.section(x, 1, 0, cut), 1, 0),
        lambda: build.take(x, build.constant(random.integers(width, size=width)), 1),
        lambda: build.matmul(
            build.reshape(x, (Formula(((rows, count.terms[0][1]),)), channels)), matrix(channels, channels)
        ),
        lambda: build.matmul(matrix(rows, rows), grid),
        lambda: build.matmul(turned, matrix(rows, rows)),
        lambda: build.matmul(apply("tanh", build.matmul(second, turned)), apply("multiply", grid, 1 / rows)),
        lambda: apply(one_of("add", "subtract", "multiply"), x, other),
        lambda: apply(one_of("add", "subtract", "multiply"), numbers(channels), grid),
        lambda: apply(one_of("add", "multiply"), numbers(rows, 1), grid),
        lambda: apply(one_of("sigmoid", "tanh", "cos", "erf", "arctan"), x),
        lambda: apply("log1p", apply("exp", apply("minimum", x, 1.237))),
        lambda: apply("divide", x, apply("add", apply("multiply", other, other), 1.0)),
        lambda: apply("multiply", x, build.stop_gradient(other)),
        lambda: apply("multiply", grid, apply("sigmoid", build.section(grid, 1, 0, 1))),
        lambda: apply("multiply", build.section(grid, 2, 0, 1), build.section(second, 1, 0, 1)),
        lambda: apply("add", grid, build.reduce(one_of("mean", "max"), second, (int(random.integers(1, 3)),))),
        lambda: apply("cos", apply("subtract", build.section(x, 1, cut, 1), numbers(width))),
        lambda: build.broadcast(build.section(grid, 2, 0, 1), grid.shape),
    ]
    return build.reshape(choices[random.integers(len(choices))](), x.shape)


def random_energies(seed, steps=6):
    """Some steps on the edges, a sum into the atoms, and some steps on those."""
    random = np.random.default_rng(seed)
    width = int(random.choice([12, 27, 48, 64, 144]))
    lengths = build.apply("sqrt", build.reduce("sum", build.apply("power", VECTORS, 2), (1,)))
    radial = build.apply("sin", build.apply("multiply", lengths, build.constant(random.uniform(0.3, 1, width))))
    nodes = [radial, build.matmul(VECTORS, build.constant(random.normal(size=(3, width)) / 4))]
    for rows in EDGES, ATOMS:
        for _ in range(steps):
            nodes.append(random_step(random, nodes[-1], nodes[random.integers(len(nodes))]))
        if rows == EDGES:
            messages = build.apply("multiply", nodes[-1], build.apply("multiply", radial, 0.3))
            embedding = build.take(build.constant(random.normal(size=(len(NUMBERS), width))), species_node(NUMBERS))
            nodes = [embedding, build.scatter("add", embedding, ENDS[1], messages)]
    return build.reshape(build.matmul(nodes[-1], build.constant(random.normal(size=(width, 1)))), (ATOMS,))


def random_inputs(random, atoms, edges):
    receivers = np.sort(random.integers(atoms, size=edges))
    vectors = random.normal(size=(edges, 3))
    vectors *= random.uniform(1, 3.9, (edges, 1)) / np.linalg.norm(vectors, axis=1, keepdims=True)
    edge_index = np.stack([random.integers(atoms, size=edges), receivers])
    structure = {"batch": np.zeros(atoms, int), "ptr": np.array([0, atoms])}
    return {"z": random.choice(NUMBERS, atoms), "edge_index": edge_index, "edge_vec": vectors, **structure}
