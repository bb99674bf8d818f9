"""A plan as a JAX function of its weights and a batch, with a back end chosen for each convolution."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from atomjit.kernels import gpu, xla
from atomjit.kernels.cpu import atomwise
from atomjit.kernels.cpu import convolution as cpu
from atomjit.kernels.cpu.edges import EdgeKernels
from atomjit.kernels.spec import Array, Edges
from atomjit.potential.precision import with_jax_defaults
from atomjit.program.evaluate import JAX, evaluate
from atomjit.program.graph import FLOAT, Counts, Node, ordered, unflatten
from atomjit.program.plan import Plan
from atomjit.structures.padding import Topology, is_padded
from atomjit.support.cache import digest


@dataclass(frozen=True)
class _Kernel:
    name: str
    operands: Any
    call: Callable


def _choose_kernel(node: Node, dtype: str, platform: str, fused: bool) -> _Kernel:
    if node.op == "atomwise":
        layers = node.attrs["layers"]
        return _Kernel("fused CPU kernel", atomwise.pack(layers.spec, layers.constants), atomwise.bind(layers.spec))
    convolution = node.attrs["convolution"]
    spec, table, mixing = convolution.spec, convolution.table, convolution.mixing
    if fused and platform == "cpu":
        operands = cpu.pack(spec, table, mixing, dtype)
        if table:
            return _Kernel("fused CPU kernel, radial table", operands, cpu.bind(spec, dtype))
        return _Kernel("fused CPU kernel, weights computed for each edge", operands, cpu.bind(spec, dtype))
    if table:
        return _Kernel("fused GPU kernel, radial table", gpu.pack(spec, table, mixing), gpu.bind(spec))

    def call(matrices: Any, xs: Any, per_edge: Any, edges: Edges) -> list[Array]:
        return xla.convolve(spec, xs, per_edge[0], per_edge[1], matrices, edges.senders, edges.receivers, platform)

    return _Kernel("XLA", [matrix.astype(dtype) for matrix in mixing], call)


class Network:
    """Weights are arguments, not part of the code, so networks with the same `form` can share executables."""

    def __init__(self, plan: Plan, dtype: str, device: Any, fused: bool) -> None:
        self.plan, self.dtype, self.device = plan, dtype, device
        self.output, self.offsets = unflatten(plan.records), plan.offsets
        nodes = ordered(self.output)
        kernels = [node for node in nodes if node.op in ("convolve", "atomwise")]
        with ThreadPoolExecutor() as pool:  # the first use of each runs a compiler
            jobs = [pool.submit(_choose_kernel, node, dtype, device.platform, fused) for node in kernels]
        self._kernels = {node: job.result() for node, job in zip(kernels, jobs, strict=True)}
        operands = {node: kernel.operands for node, kernel in self._kernels.items()}
        operands |= {node: node.attrs["value"].astype(dtype) for node in nodes if _is_argument(node)}
        self._slots = {node: k for k, node in enumerate(operands)}
        self._on_host = list(operands.values())
        self.kernel_names = [kernel.name for node, kernel in self._kernels.items() if node.op == "convolve"]
        self.atomwise_groups = len(kernels) - len(self.kernel_names)
        self.fused_on_gpu = any(name.startswith("fused GPU") for name in self.kernel_names)
        self.unfused_products = sum(node.op == "product" for node in nodes)
        self.fused = any(name.startswith("fused") for name in self.kernel_names)
        self.edge_kernels = EdgeKernels(dtype) if self.fused and not self.fused_on_gpu else None
        layout = [(array.shape, array.dtype) for array in jax.tree.leaves(self._on_host)]
        wiring = [(record[:4], _form(node)) for record, node in zip(plan.records, nodes, strict=True)]
        self.form = digest(repr((dtype, self.kernel_names, layout, wiring)))

    @functools.cached_property
    def weights(self) -> list:
        """On the device from their first use, which a forked process never makes."""
        return with_jax_defaults(jax.device_put, self._on_host, self.device)

    def __call__(self, weights: list, inputs: dict[str, Array], topology: Topology) -> Array:
        senders, receivers = inputs["edge_index"]
        edges = Edges(senders, topology.rows, topology.by_sender, topology.sender_rows, receivers)

        def convolve(node: Node, *arguments: Array) -> list[Array]:
            spec = node.attrs["convolution"].spec
            xs, per_edge = list(arguments[: len(spec.inputs)]), arguments[len(spec.inputs) :]
            return self._kernels[node].call(
                weights[self._slots[node]], xs, per_edge[0] if spec.polynomials else per_edge, edges
            )

        def per_atom(node: Node, *arguments: Array) -> list[Array]:
            real_atoms = topology.ptr[-2 if is_padded(topology) else -1]
            return self._kernels[node].call(weights[self._slots[node]], list(arguments), real_atoms)

        extensions: dict[str, Callable] = {
            "constant": lambda n: weights[self._slots[n]] if n in self._slots else _literal(n, self.dtype),
            "convolve": convolve,
            "atomwise": per_atom,
            "item": lambda node, outputs: outputs[node.attrs["index"]],
        }
        counts = Counts(len(topology.z), len(senders), len(topology.ptr) - 1)
        return evaluate(self.output, JAX, counts, inputs, precision=self.dtype, extensions=extensions)


def _is_argument(node: Node) -> bool:
    # An empty array carries nothing, and some back ends crash on one.
    return node.op == "constant" and node.dtype == FLOAT and all(node.shape)


def _literal(node: Node, dtype: str) -> np.ndarray:
    return node.attrs["value"].astype(dtype if node.dtype == FLOAT else node.dtype)


def _form(node: Node) -> Any:
    if node.op == "constant":
        return None if _is_argument(node) else digest(node.attrs["value"].tobytes())
    if node.op == "convolve":
        return node.attrs["convolution"].spec
    if node.op == "atomwise":
        return node.attrs["layers"].spec
    if node.op == "product":
        return [{**vars(path), "coefficients": path.coefficients.tolist()} for path in node.attrs["paths"]]
    return node.attrs
