"""The order in which a tile of rows goes through a routine's steps, and the scratch memory that this takes.

Stages come in threes: calls such as matrix products, one loop for the numbers with rows as the vector axis, and loops
for the vectors with channels as the axis. A vector stays in registers unless a later stage needs it.
"""

from collections import defaultdict

from atomjit.kernels.routine import Apply, Coefficient, Fixed, Number, Part, Piece, Read, Routine, Step, Sum

CALLS, NUMBERS, VECTORS = range(3)
_PADDING = 32  # numbers; a whole panel of a matrix on any machine


def padded(width: int) -> int:
    return -(-width // _PADDING) * _PADDING


class Schedule:
    def __init__(self, routine: Routine, lanes: int) -> None:
        self.steps, self._lanes = routine.steps, lanes
        self.users: dict[int, list[int]] = defaultdict(list)
        self.written = {write.step for write in routine.writes}
        self.needed: list[int] = []
        for k in reversed(range(len(self.steps))):
            if k in self.written or self.users[k]:
                self.needed.append(k)
                for n in self.steps[k].inputs:
                    self.users[n].append(k)
        self.needed.reverse()
        self.stage = self._stages()
        self.offsets, self.row_size = self._lay_out()

    def kind(self, k: int) -> int | None:
        """None for what is only an address or a literal."""
        match self.steps[k]:
            case Step(Number() | Fixed() | Coefficient()):
                return None
            case Step(Read(), _, width):
                return CALLS if width % self._lanes else None  # a copy, since whole vectors would pass the array's end
            case Step(Part(), _, width):
                return CALLS if width == 1 else None
            case Step(Apply(), _, 1):
                return NUMBERS
            case Step(Apply() | Piece() | Sum()):
                return VECTORS
        return CALLS

    def is_inline(self, k: int) -> bool:
        return self.kind(k) == VECTORS and not isinstance(self.steps[k].action, Sum)

    def is_root(self, k: int) -> bool:
        return k in self.written or any(self.kind(n) != VECTORS for n in self.users[k])

    def _stages(self) -> dict[int, int]:
        stage: dict[int, int] = {}
        for k in self.needed:
            kind, inputs = self.kind(k), self.steps[k].inputs
            shared = (kind == NUMBERS == self.kind(n) or (kind == VECTORS and self.is_inline(n)) for n in inputs)
            first = max((stage[n] + (not same) for n, same in zip(inputs, shared, strict=True)), default=-1)
            stage[k] = first if kind is None else max(first, 0) + (kind - max(first, 0)) % 3
        for k in reversed(self.needed):
            if self.is_inline(k) and not self.is_root(k):
                stage[k] = min(stage[n] for n in self.users[k])
        return stage

    def is_stored(self, k: int) -> bool:
        """Whether it has a place in scratch memory."""
        if not self.is_inline(k):
            return self.kind(k) is not None
        ragged = k in self.written and self.steps[k].width % self._lanes
        return bool(ragged) or any(self.kind(n) != VECTORS or self.stage[n] > self.stage[k] for n in self.users[k])

    def write_stage(self, k: int) -> int:
        if self.is_inline(k):
            return self.stage[k]
        return self.stage[k] + 1 + (VECTORS - self.stage[k] - 1) % 3

    def _lay_out(self) -> tuple[dict[int, int], int]:
        """Where in a row of scratch memory each stored vector is. A place is used again once its stages are over."""
        last: dict[int, int] = {}
        for k in reversed(self.needed):
            uses = (last[n] if self.kind(n) is None else self.stage[n] for n in self.users[k])
            last[k] = max([self.write_stage(k) if k in self.written else 0, *uses])
        offsets: dict[int, int] = {}
        free_after: dict[int, dict[int, int]] = defaultdict(dict)  # by size and offset
        used = 0
        for k in sorted(
            (k for k in self.needed if self.steps[k].width > 1 and self.is_stored(k)), key=self.stage.__getitem__
        ):
            places = free_after[size := padded(self.steps[k].width)]
            offsets[k] = next((offset for offset, stage in places.items() if stage < self.stage[k]), used)
            places[offsets[k]], used = last[k], max(used, offsets[k] + size)
        return offsets, used + 16  # an odd number of cache lines, so that a tile's rows spread over the cache
