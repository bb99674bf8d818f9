"""Drawing the linear layer after a convolution into it.

While layouts are chosen, a convolution is a "messages" node, and each thing read from it a "mixed" node: a sum of
paths, each times a matrix. At the end, the mixed nodes still in use become the convolution's outputs, so paths that
nothing reads, as in a last layer, are never computed.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from atomjit.kernels.spec import Block, Path, Spec, Term
from atomjit.kernels.table import Table
from atomjit.program import build
from atomjit.program.graph import ATOMS, FLOAT, Node, ordered, rewrite


@dataclass(frozen=True, eq=False)
class Convolution:
    """Attributes of a "convolve" node. Its inputs are x's blocks, then the edge vectors if tabulated, else y, w."""

    spec: Spec
    mixing: tuple[np.ndarray, ...]
    table: Table | None


def mixed(messages: Node, rows: int, matrices: dict[int, np.ndarray], raw: bool = False) -> Node:
    width = next(iter(matrices.values())).shape[1]
    return Node("mixed", (messages,), (ATOMS, rows, width), FLOAT, {"matrices": matrices, "raw": raw})


def scaled_mixing(node: Node, scale: np.ndarray) -> Node:
    return mixed(node.inputs[0], node.shape[1], {path: m * scale for path, m in node.attrs["matrices"].items()})


def add_blocks(a: Node, b: Node) -> Node:
    if not (a.op == b.op == "mixed" and a.inputs == b.inputs and a.shape == b.shape):
        return build.apply("add", a, b)
    first, second = a.attrs["matrices"], b.attrs["matrices"]
    return mixed(a.inputs[0], a.shape[1], {path: first.get(path, 0) + second.get(path, 0) for path in first | second})


def finish_convolutions(output: Node) -> Node:
    # Readers of the same paths share one output block, side by side.
    readers: dict[int, dict[tuple[int, ...], list[Node]]] = defaultdict(lambda: defaultdict(list))
    places: dict[int, tuple[int, int]] = {}
    for node in ordered(output):
        if node.op == "mixed":
            groups, paths = readers[id(node.inputs[0].attrs)], tuple(sorted(node.attrs["matrices"]))
            start = sum(reader.shape[2] for reader in groups[paths])
            groups[paths].append(node)
            places[id(node.attrs)] = list(groups).index(paths), start

    def change(node: Node) -> Node:
        if node.op == "messages":
            return _convolve(node, readers[id(node.attrs)])
        if node.op != "mixed":
            return node
        target, start = places[id(node.attrs)]
        block = node.inputs[0].attrs["convolution"].spec.outputs[target]
        return build.section(
            Node("item", node.inputs, (ATOMS, *block), FLOAT, {"index": target}), 2, start, node.shape[2]
        )

    return rewrite(output, change)


def _convolve(messages: Node, readers: dict[tuple[int, ...], list[Node]]) -> Node:
    found, source_of = messages.attrs["found"], messages.attrs["source_of"]
    sources = sorted({source_of[k] for group in readers for k in group})
    entries = sorted((sources.index(source_of[k]), k, target) for target, group in enumerate(readers) for k in group)
    groups = list(readers.values())
    paths, mixing = [], []
    for source, k, target in entries:
        flat = found.paths[k]
        # Dividing out the path's overall factor lets layers that differ only in it share a kernel.
        size = np.abs(flat.coefficients).max() or 1.0
        nonzero = np.argwhere(np.abs(flat.coefficients) > 1e-10 * size).tolist() or [[0, 0, 0]]
        terms = (
            Term(a, flat.y_offset + h, b, float(f"{flat.coefficients[a, h, b] / size:.14g}")) for a, h, b in nonzero
        )
        paths.append(Path(source, target, flat.w_offset, tuple(terms)))
        mixing.append(size * np.hstack([reader.attrs["matrices"][k] for reader in groups[target]]))
    xs = [messages.inputs[source] for source in sources]
    spec = Spec(
        inputs=tuple(Block(*x.shape[1:]) for x in xs),
        outputs=tuple(Block(group[0].shape[1], sum(reader.shape[2] for reader in group)) for group in groups),
        paths=tuple(paths),
        harmonics=found.harmonics,
        columns=found.columns,
        input_gradient=any("edge_vec" in x.sources for x in xs),
        polynomials=found.polynomials,
    )
    per_edge = messages.inputs[-1 if found.table else -2 :]
    return Node("convolve", (*xs, *per_edge), (), FLOAT, {"convolution": Convolution(spec, tuple(mixing), found.table)})
