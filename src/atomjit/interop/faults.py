"""What stands in the way of a conversion, and where in the user's code."""

import inspect
import linecache
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

import torch

from atomjit.program.graph import Operator
from atomjit.support.errors import ConversionError

MACHINERY = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")})
_ENTRY = str(Path(__file__).with_name("calling.py"))

Place = tuple[tuple[CodeType, int], ...]  # innermost first


def current_place() -> Place:
    """The innermost line outside torch and, if that is in a library, the line of the user's that led there."""
    place: list[tuple[CodeType, int]] = []
    frame = inspect.currentframe()
    while frame and (file := frame.f_code.co_filename) != _ENTRY:
        installed = file.startswith(_INSTALLED)
        if not file.startswith(MACHINERY) and not (place and installed):
            place.append((frame.f_code, frame.f_lineno))
            if not installed:
                break
        frame = frame.f_back
    return tuple(place)


@dataclass(frozen=True)
class Fault:
    cause: str
    remedy: str
    place: Place

    def __str__(self) -> str:
        lines = [f"- {self.cause}"]
        for code, line in reversed(self.place):
            lines.append(f'    in {code.co_qualname}, file "{code.co_filename}", line {line}')
            lines.append(f"      {linecache.getline(code.co_filename, line).strip()}")
        return "\n".join([*lines, f"  {self.remedy}"])


@dataclass(frozen=True)
class Missing(Operator):
    """Stands for what could not be captured. It is a fault only if the energy needs it."""

    fault: Fault


def missing_operator(name: str, place: Place) -> Fault:
    return Fault(f"The operator {name} is not supported.", "Write it in terms of simpler operators.", place)


def value_read(place: Place) -> Fault:
    return Fault(
        "Python reads a tensor's values here (a branch, .item(), .tolist() or .numpy()), and they change with the "
        "structure.",
        "Use torch.where in place of a branch, and pass sizes such as dim_size=len(data.z) explicitly.",
        place,
    )


def data_dependent_shape(name: str, place: Place) -> Fault:
    return Fault(
        f"The shape that {name} gives depends on a tensor's values.",
        "Keep the shape fixed, or choose the rows with a boolean mask.",
        place,
    )


def selection_observed(place: Place) -> Fault:
    return Fault(
        "This depends on how many rows a mask selected, or on their positions among the selected.",
        "Compute on each selected row alone, then sum or scatter. Or keep all rows, and use torch.where.",
        place,
    )


def size_dependent(place: Place) -> Fault:
    return Fault(
        "What this does changes with the structure's size, in a way that is not a formula in that size.",
        "Replace Python loops and branches over atoms or edges with tensor operations, and len(x[mask]) with "
        "mask.sum().",
        place,
    )


def chance(place: Place) -> Fault:
    return Fault(
        "The energy depends on the random numbers drawn here, so it is no function of the structure.",
        "Switch the draw off in evaluation mode, or replace it with a value of your choice.",
        place,
    )


def direct_forces() -> ConversionError:
    return ConversionError(
        "The module predicts forces directly: those that it returns are not the gradient of its energy. atomjit gives "
        "only that gradient, which would be another model, so it was refused. Use a conservative version of the "
        "model; or, if the gradient is what you want, wrap it in a module that returns the energy alone."
    )


def refusal(faults: Iterable[Fault]) -> ConversionError:
    return ConversionError("\n".join(["The module cannot be converted:", *dict.fromkeys(map(str, faults))]))
