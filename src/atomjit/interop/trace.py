"""Record what a module does to real tensors of one size."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from atomjit.interop import faults
from atomjit.interop.aliasing import Aliases
from atomjit.interop.faults import Fault, Missing, Place, current_place
from atomjit.interop.isolation import InFloat64, OnCpu
from atomjit.interop.lowering import LOWERINGS
from atomjit.interop.lowering.counting import is_countable, is_tally
from atomjit.interop.lowering.indexing import fills_a_mask, is_mask
from atomjit.interop.lowering.registry import Out, UnsupportedError, dtype_name
from atomjit.interop.masking import with_masks
from atomjit.interop.selection import Selections
from atomjit.interop.whole import Whole
from atomjit.program import build
from atomjit.program import operators as ops
from atomjit.program.graph import FLOAT, Node, ordered

aten = torch.ops.aten
_INDEX_INPUTS = {"batch", "ptr", "edge_index"}


class Tracer(InFloat64):
    """Builds nodes as operators run. `overturn` names a truth test whose answer is to be reversed."""

    def __init__(self, overturn: int | None = None) -> None:
        super().__init__()
        self.aliases = Aliases()
        self.places: dict[Node, Place] = {}
        self.faults: list[Fault] = []
        self.tests: list[Place] = []  # where Python took the truth of a tensor
        self.sizes: list[tuple[int, Place]] = []  # integers that Python took from the index arrays, like batch.max()
        self.frozen: set[str] = set()  # weights whose values Python read
        self._selections = Selections(lambda: [*self.aliases.nodes(), *self.places])
        self._overturn = overturn
        self._within: list[Callable] = []  # the decompositions now running
        self._recording = True

    def node(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self.aliases:
            self.aliases.bind(value, node := build.constant(value.detach().numpy().copy()))
            self.places[node] = current_place()
        return self.aliases.read(value)

    def argument(self, value: Any) -> Any:
        node = self.node(value)
        # Autograd has lost sight of a value that the geometry went into, as after torch.no_grad().
        tracking = not self._within and torch.is_grad_enabled()
        if tracking and isinstance(node, Node) and node.dtype == FLOAT and "edge_vec" in node.sources:
            return node if value.requires_grad else build.stop_gradient(node)
        return node

    @property
    def selects(self) -> bool:
        return bool(self._selections.by_length)

    def output(self, value: torch.Tensor) -> Node:
        return with_masks(self.argument(value), self._selections, self.places)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._recording = self._recording, False
        try:
            yield
        finally:
            self._recording = before

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = tree_map(self.widen, (args, kwargs or {}))
        if not self._recording:
            return self.run(func, args, kwargs)
        if func._schema.is_mutable:
            return self._mutate(func, args, kwargs)
        if func.namespace == "prims":  # met inside decompositions
            return self._inside(func.impl_aten, args, kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            return self._inside(func.decompose, args, kwargs)
        if func in _BY_MASK and self._selects(args[func is not aten.nonzero.default]):
            return self._inside(_BY_MASK[func], (self, *args), kwargs)
        if func in _INDEXED and any(map(_is_mask, args[1])):
            args = self._without_masks(func, *args)
        return self._record(func, args, kwargs)

    def _without_masks(self, func: Any, x: torch.Tensor, indices: list, *rest: Any) -> tuple:
        if func is aten.index.Tensor or not fills_a_mask(*tree_map(self.node, (x, indices, rest[0]))):
            parts = [self.where(index) if _is_mask(index) and self._selects(index) else [index] for index in indices]
            indices = [index for part in parts for index in part]
        return x, indices, *rest

    def _selects(self, mask: torch.Tensor) -> bool:
        return bool(mask.ndim and mask.numel() and self.node(mask).sources)

    def where(self, mask: torch.Tensor) -> list[torch.Tensor]:
        """As `torch.where(mask)`, with the true entries repeated or cut to the length that marks this selection."""
        nodes = self._selections.coordinates(self.node(mask))
        found = np.flatnonzero(mask.detach().numpy()) if mask.detach().numpy().any() else np.zeros(1, int)
        tensors = list(map(torch.from_numpy, np.unravel_index(np.resize(found, nodes[0].shape), mask.shape)))
        for tensor, node in zip(tensors, nodes, strict=True):
            self.aliases.bind(tensor, node)
            self.places.setdefault(node, current_place())
        return tensors

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        try:
            return super().run(func, args, kwargs)
        except (IndexError, RuntimeError) as error:
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            if not self._selections.within(dim for tensor in tensors for dim in tensor.shape):
                raise
            # Where a trace selects nothing, some other row stands in, and an index made from that can be out of range.
            zeroed = tree_map_only(torch.Tensor, lambda x: x if x.is_floating_point() else torch.zeros_like(x), args)
            try:
                return super().run(func, zeroed, kwargs)
            except (IndexError, RuntimeError):
                raise faults.refusal([faults.selection_observed(current_place())]) from error

    def _inside(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        self._within.append(function)
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._within.pop()

    def _record(self, func: Any, args: tuple, kwargs: dict) -> Any:
        result = self.run(func, args, kwargs)
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if not tensors:
            return self.read_out(result, *tree_leaves(args)) if isinstance(result, bool | int | float) else result
        place = current_place()
        for tensor, node in zip(tensors, self._lower(func, args, kwargs, tensors, place), strict=True):
            if not tensor.numel():
                self.aliases.bind(tensor, build.full(tensor.shape, 0, dtype_name(tensor.dtype)))
            elif func.is_view and not isinstance(node.op, Missing) and func is not aten.lift_fresh.default:
                self.aliases.bind_view(tensor, node, args[0])
            else:
                self.aliases.bind(tensor, node)
            self.places.setdefault(node, place)
        return result

    def _lower(self, func: Any, args: tuple, kwargs: dict, tensors: list[torch.Tensor], place: Place) -> list[Node]:
        outs = [Out(tuple(tensor.shape), dtype_name(tensor.dtype)) for tensor in tensors]
        arguments, options = tree_map(self.node if func.is_view else self.argument, (args, kwargs))
        inputs = tuple(leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Node))
        name, lowering = str(func), _lowering(func)
        if func is aten.detach.default and not args[0].requires_grad:
            return [arguments[0]]  # torch's constructors detach their own results
        if _has_data_dependent_shape(func, outs[0], arguments, options):
            self.faults.append(faults.data_dependent_shape(name, place))
            return [Node(Missing(self.faults[-1]), inputs, *out) for out in outs]
        if not any(tensor.numel() for tensor in tensors):
            return [build.full(out.shape, 0, out.dtype) for out in outs]
        random = torch.Tag.nondeterministic_seeded in func.tags
        try:
            if any(tensor.is_complex() for tensor in tensors):
                raise UnsupportedError("on complex numbers")
            if lowering:
                several = len(func._schema.returns) > 1 or isinstance(func._schema.returns[0].type, torch.ListType)
                return tree_leaves(lowering(outs if several else outs[0], *arguments, **options))
            if not (random or func.is_view or any(node.sources for node in inputs)):
                return [build.constant(tensor.detach().numpy().copy()) for tensor in tensors]
            decomposition = decomposition_table.get(func)
            if decomposition and not (random or func.is_view or decomposition in self._within):
                parts = self._inside(decomposition, args, kwargs)
                if parts is not NotImplemented:
                    nodes = [self.node(part) for part in tree_leaves(parts) if part is not None]
                    new = ordered(*nodes, known=inputs.__contains__)
                    if not any(isinstance(node.op, Missing) and self.places.get(node) == place for node in new):
                        return nodes
        except UnsupportedError as error:
            name += f" {error}"
        return [Node(Missing(faults.missing_operator(name, place)), inputs, *out) for out in outs]

    def _mutate(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """Run an in-place or out= operator as its functional twin and a copy."""
        target = kwargs.get("out", args[0] if args else None)
        options = {name: value for name, value in kwargs.items() if name != "out"}
        twin = _functional_twin(func)
        if twin is None or not isinstance(target, torch.Tensor):
            self.faults.append(faults.missing_operator(str(func), current_place()))
            return func(*args, **kwargs)
        self.node(target)
        value = self.__torch_dispatch__(twin, (), args, options)
        if torch.Tag.inplace_view in func.tags:
            self.aliases.bind_view(target, self.node(value), value)
            return func(*args, **kwargs)
        node = build.cast(self.node(value), dtype_name(target.dtype))
        if target.shape != value.shape:
            self.aliases.bind(target.resize_(value.shape), node)
        elif target.numel():
            try:
                self.aliases.write(target, node)
            except UnsupportedError as error:
                self.faults.append(faults.missing_operator(f"{func} {error}", current_place()))
        return target.copy_(value)

    def read_out(self, value: Any, *tensors: Any) -> Any:
        """Account for a Python value that was taken from these tensors."""
        read = [self.node(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)]
        nodes = ordered(*read)
        sources = {source for node in nodes for source in node.sources}
        if sources <= {"weights"}:
            self.frozen.update(node.op.name for node in nodes if isinstance(node.op, ops.Weight))
        elif isinstance(value, bool):
            self.tests.append(current_place())
            return not value if self._overturn == len(self.tests) - 1 else value
        elif (
            isinstance(value, int)
            and sources <= _INDEX_INPUTS
            and all(map(_keeps_sizes, ordered(*read, known=_is_total)))
        ):
            self.sizes.append((value, current_place()))
        else:
            self.faults.append(faults.value_read(current_place()))
        return value


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _nonzero(tracer: Tracer, mask: torch.Tensor) -> torch.Tensor:
    with tracer.paused():
        coordinates = tracer.where(mask)
    return torch.stack(coordinates, 1)


def _masked_select(tracer: Tracer, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return aten.index.Tensor(x, [mask])


def _masked_scatter(tracer: Tracer, x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.index_put((mask,), source.flatten())


_BY_MASK: dict[Any, Callable] = {
    aten.nonzero.default: _nonzero,
    aten.masked_select.default: _masked_select,
    aten.masked_scatter.default: _masked_scatter,
}
_INDEXED = {aten.index.Tensor, aten.index_put.default, aten._index_put_impl.default}


class TracedCalls(OnCpu):
    """The calls that never reach the dispatcher, or that must be seen whole."""

    def __init__(self, tracer: Tracer, given: torch.dtype = torch.float64) -> None:
        super().__init__(given)
        self.tracer = tracer

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        tracer, kwargs = self.tracer, kwargs or {}
        if func is Whole.forward:
            with tracer.paused():
                result = func(*args)
                inputs = tuple(tracer.argument(tracer.widen(tensor)) for tensor in args[1:])
            tracer.aliases.bind(result, args[0].operator(*inputs, shape=tuple(result.shape)))
            return result
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            with tracer.paused():
                tracer.read_out(None, tracer.widen(args[0]))
                return func(*args, **kwargs)
        if func is torch.Tensor.__bool__ and args[0].dtype != torch.bool:
            return bool(args[0] != 0)
        if func is torch.nn.functional.one_hot and (classes := kwargs.get("num_classes", (*args, -1, -1)[1])) > 0:
            return (args[0][..., None] == torch.arange(classes)).long()  # torch's own reads the values to check them
        return super().__torch_function__(func, types, args, kwargs)


def _lowering(func: Any) -> Callable | None:
    if func.namespace != "aten":
        return None
    return LOWERINGS.get(f"{func._opname}.{func._overloadname}") or LOWERINGS.get(func._opname)


@functools.cache
def _functional_twin(func: Any) -> Any:
    def signature(op: Any) -> list:
        return [str(argument.type) for argument in op._schema.arguments if not argument.is_out]

    name = func._opname.replace("__i", "__", 1) if func._opname.startswith("__") else func._opname.removesuffix("_")
    packet = getattr(aten, name, None) if func.namespace == "aten" else None
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    return next((op for op in overloads if not op._schema.is_mutable and signature(op) == signature(func)), None)


def _has_data_dependent_shape(func: Any, out: Out, arguments: tuple, options: dict) -> bool:
    if torch.Tag.dynamic_output_shape not in func.tags:
        return False
    if func is aten.index.Tensor:
        return any(is_mask(index) and index.sources for index in arguments[1])
    if func is aten.bincount.default and is_countable(out, *arguments, **options):
        return False
    if func is aten.repeat_interleave.Tensor and is_tally(arguments[0]):
        return False
    return any(isinstance(leaf, Node) and leaf.sources for leaf in tree_leaves(arguments))


def _is_total(node: Node) -> bool:
    return node.op == ops.Reduce("sum", (0,)) and is_tally(node.inputs[0])


def _keeps_sizes(node: Node) -> bool:
    moves = ops.Input | ops.Scalar | ops.Reshape | ops.Slice | ops.Transpose | ops.Broadcast | ops.Cast
    match node.op:
        case ops.Reduce("max") | ops.Elementwise("add" | "subtract"):
            return True
    return isinstance(node.op, moves)
