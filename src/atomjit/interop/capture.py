"""Trace a module at several sizes, and return one graph or say what is in the way."""

import dis
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from atomjit.interop import faults
from atomjit.interop.calling import Model
from atomjit.interop.generalise import MismatchError, fit, generalise
from atomjit.interop.lowering.registry import dtype_name
from atomjit.interop.samples import random_inputs
from atomjit.interop.trace import TracedCalls, Tracer
from atomjit.program import build
from atomjit.program.graph import Counts, Node, ordered, resolve, rewrite
from atomjit.program.operators import Broadcast, Input, Reshape, Slice, Transpose, Weight
from atomjit.program.program import SLOT_INPUTS

# Primes, so that no count is mistaken for another, or for a width of the model's. Five are traced, and one more for
# triplets and for slots if the module reads them.
_SMALL = (
    Counts(11, 37, 2, 67, 23),
    Counts(13, 59, 5, 131, 31),
    Counts(19, 43, 3, 97, 29),
    Counts(29, 71, 7, 83, 19),
    Counts(17, 101, 3, 157, 41),
    Counts(23, 53, 5, 113, 37),
    Counts(31, 47, 2, 149, 17),
)
# One more trace, as large as is cheap, shows code that takes another branch for large structures. Its counts have many
# divisors, to show branches on those too. The probes cover the smallest structures.
_LARGE = (
    Counts(100800, 201600, 60, 302400, 24),
    Counts(10080, 20160, 60, 30240, 24),
    Counts(1260, 2520, 60, 5040, 24),
    Counts(180, 420, 60, 840, 24),
)
_NUMBERS_IN_LARGE_TRACE = 1e8


@dataclass(frozen=True)
class Capturer:
    model: Model
    parameters: Sequence[tuple[str, torch.Tensor]]
    numbers: Sequence[int]
    cutoff: float
    angle_cutoff: float | None = None

    def graph(self, batched: bool) -> tuple[Node, bool]:
        """And whether the module selects rows by value. With `batched` false, it only ever sees one structure."""
        small, larger = ([c if batched else c._replace(structures=1) for c in sizes] for sizes in (_SMALL, _LARGE))
        traces = [self._checked_trace(small[0], first=True)]
        unread = {"triplets": self.angle_cutoff is None, "slots": SLOT_INPUTS.isdisjoint(traces[0][1].sources)}
        small = small[: len(small) - sum(unread.values())]
        traces += [self._checked_trace(count, first=False) for count in small[1:]]

        def merged(sizes: Sequence[Counts]) -> Node:
            fixed = {name: 1 for name in unread if unread[name]}
            return _merged(traces, tuple(count._replace(**fixed) for count in sizes))

        nodes = ordered(merged(small))
        large = next((count for count in larger if _numbers_held(nodes, count) < _NUMBERS_IN_LARGE_TRACE), larger[-1])
        traces.append(self._checked_trace(large, first=False))
        output = merged([*small, large])
        frozen = {name: tensor for name, tensor in self.parameters if any(name in t.frozen for t, _ in traces)}

        def freeze(node: Node) -> Node | None:
            if isinstance(node.op, Weight) and node.op.name in frozen:
                return build.constant(frozen[node.op.name].detach().double().cpu().numpy())
            return None

        return rewrite(output, freeze), traces[0][0].selects

    def _trace(self, counts: Counts, tracer: Tracer) -> Node:
        arrays = random_inputs(counts, self.numbers, self.cutoff, self.angle_cutoff)
        inputs = {name: torch.tensor(array, requires_grad=name == "edge_vec") for name, array in arrays.items()}
        named: list[tuple[type[Input | Weight], str, torch.Tensor]] = [(Input, *item) for item in inputs.items()] + [
            (Weight, *item) for item in self.parameters
        ]
        for op, name, tensor in named:
            node = op(name)(shape=tuple(tensor.shape), dtype=dtype_name(tensor.dtype))
            tracer.aliases.bind(tracer.widen(tensor), node)
        with TracedCalls(tracer, self.model.dtype), tracer:
            energies = self.model(inputs)
        return tracer.output(energies)

    def _checked_trace(self, counts: Counts, first: bool) -> tuple[Tracer, Node]:
        tracer = Tracer()
        output = self._trace(counts, tracer)
        found = tracer.faults + [node.op.fault for node in ordered(output) if isinstance(node.op, faults.Missing)]
        if first:
            branches = (place for k, place in enumerate(tracer.tests) if not self._is_assertion(counts, k, place))
            found += map(faults.value_read, branches)
        if found:
            raise faults.refusal(found)
        return tracer, output

    def _is_assertion(self, counts: Counts, test: int, place: faults.Place) -> bool:
        """Whether the other answer only leads to a `raise` in the same function. Such a check is dropped."""
        try:
            self._trace(counts, Tracer(overturn=test))
        except Exception as error:
            traceback = error.__traceback__
            while traceback and traceback.tb_next:
                traceback = traceback.tb_next
            if traceback and place and (code := traceback.tb_frame.f_code) is place[0][0]:
                return dis.opname[code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
        return False


def _numbers_held(nodes: Sequence[Node], counts: Counts) -> int:
    computed = (node for node in nodes if not isinstance(node.op, Reshape | Transpose | Slice | Broadcast))
    return sum(math.prod(resolve(dim, counts) for dim in node.shape) for node in computed)


def _merged(traces: Sequence[tuple[Tracer, Node]], counts: tuple[Counts, ...]) -> Node:
    tracers = [tracer for tracer, _ in traces]
    if new := [place for tracer in tracers for place in tracer.tests if place not in tracers[0].tests]:
        raise faults.refusal([faults.value_read(new[0])])
    for reads in zip(*(tracer.sizes for tracer in tracers), strict=False):
        if fit(tuple(value for value, _ in reads), counts, True) is None:
            raise faults.refusal([faults.value_read(reads[0][1])])
    try:
        return generalise([output for _, output in traces], counts)
    except MismatchError as error:
        place = next((tracers[0].places[node] for node in error.nodes if tracers[0].places.get(node)), ())
        raise faults.refusal([faults.size_dependent(place)]) from None
