"""Which node each live tensor stands for, kept right through views and in-place updates."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from atomjit.interop.lowering.registry import UnsupportedError
from atomjit.program import build
from atomjit.program.graph import Node
from atomjit.program.operators import Broadcast, Reshape, Slice, Transpose


@dataclass
class _Storage:
    value: Node


@dataclass
class _Entry:
    storage: _Storage
    steps: tuple[Node, ...]  # the view nodes that lead from the storage to this tensor
    value: Node
    read_from: Node  # the storage's value when `value` was worked out


class Aliases:
    def __init__(self) -> None:
        self._entries: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor in self._entries

    def nodes(self) -> list[Node]:
        return [entry.value for entry in self._entries.values()]

    def bind(self, tensor: torch.Tensor, node: Node) -> None:
        self._entries[tensor] = _Entry(_Storage(node), (), node, node)

    def bind_view(self, tensor: torch.Tensor, node: Node, base: torch.Tensor) -> None:
        start, entry = self.read(base), self._entries[base]
        steps, step = [], node
        while step is not start:
            steps.append(step)
            step = step.inputs[0]
        self._entries[tensor] = _Entry(entry.storage, (*entry.steps, *reversed(steps)), node, entry.storage.value)

    def read(self, tensor: torch.Tensor) -> Node:
        entry = self._entries[tensor]
        if entry.read_from is not entry.storage.value:
            entry.value, entry.read_from = _replay(entry)[-1], entry.storage.value
        return entry.value

    def write(self, tensor: torch.Tensor, node: Node) -> None:
        entry = self._entries[tensor]
        entry.value = node
        for step, whole in reversed(list(zip(entry.steps, _replay(entry), strict=False))):
            match step.op:
                case Reshape() | Broadcast():
                    if np.prod(step.shape) != np.prod(whole.shape):
                        raise UnsupportedError("on an expanded tensor")
                    node = build.reshape(node, whole.shape)
                case Transpose(axes):
                    node = build.transpose(node, np.argsort(axes).tolist())
                case Slice(axis, start, stride):
                    node = build.update(whole, node, axis, start, stride)
        entry.storage.value = entry.read_from = node


def _replay(entry: _Entry) -> list[Node]:
    values = [entry.storage.value]
    for step in entry.steps:
        values.append(step.with_inputs(values[-1]))
    return values
