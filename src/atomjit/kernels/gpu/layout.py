"""Where each path's numbers lie in the GPU's arrays. Channels are padded to whole slabs, one channel to a lane."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from atomjit.kernels.gpu.ptx import WARP
from atomjit.kernels.spec import Array, Block, Path, Spec
from atomjit.kernels.table import DEGREE, Table

assert DEGREE == 3, "the kernels read a piece's coefficients in one load of four"


class Placed(NamedTuple):
    path: Path
    column: int  # where its channels start in the padded table
    offset: int  # and in its target's messages


@dataclass(frozen=True)
class Layout:
    """Only the blocks that some path uses, by their index in the spec."""

    paths: tuple[Placed, ...]
    inputs: dict[int, Block]  # padded
    messages: dict[int, Block]  # the channels of all the paths into an output block, side by side
    columns: int

    @property
    def slabs(self) -> int:
        return sum(block.channels for block in self.inputs.values()) // WARP


def arrange(spec: Spec) -> Layout:
    # The longest tasks are started first, so that short ones fill the end of the launch.
    sources = sorted({path.source for path in spec.paths}, key=lambda source: (-spec.inputs[source].rows, source))
    inputs = {i: Block(spec.inputs[i].rows, -(-spec.inputs[i].channels // WARP) * WARP) for i in sources}
    widths: dict[int, int] = {}
    paths, column = [], 0
    for path in spec.paths:
        paths.append(Placed(path, column, widths.setdefault(path.target, 0)))
        column += inputs[path.source].channels
        widths[path.target] += inputs[path.source].channels
    messages = {i: Block(spec.outputs[i].rows, width) for i, width in widths.items()}
    return Layout(tuple(paths), inputs, messages, column)


def pack(spec: Spec, table: Table, mixing: Sequence[Array]) -> tuple[np.ndarray, ...]:
    """The weights as the kernels read them.

    First the table's cells, [LOOKUP_CELLS + 1, 4]: the piece, its centre and stretch, and the table's scale. Then its
    pieces, [pieces, padded columns, 4]. Then a matrix [message channels, output channels] for each block of messages.
    """
    layout = arrange(spec)
    lookup = table.lookup
    cells = np.stack([lookup, table.centre[lookup], table.stretch[lookup], np.full(len(lookup), table.scale)], axis=1)
    pieces = np.zeros((len(table.coefficients), layout.columns, DEGREE + 1), np.float32)
    matrices = {
        i: np.zeros((block.channels, spec.outputs[i].channels), np.float32) for i, block in layout.messages.items()
    }
    for (path, column, offset), matrix in zip(layout.paths, mixing, strict=True):
        channels = spec.inputs[path.source].channels
        pieces[:, column : column + channels] = table.coefficients[:, :, path.column : path.column + channels].mT
        matrices[path.target][offset : offset + channels] = matrix
    return cells.astype(np.float32), pieces, *matrices.values()
