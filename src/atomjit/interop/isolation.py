"""Running a private copy of the user's module in float64 on the CPU, whatever dtype and device it names."""

import copy
import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from atomjit.interop.faults import MACHINERY
from atomjit.support.errors import ConversionError

_CPU = torch.device("cpu")
_READ_DTYPE = torch.Tensor.dtype.__get__  # type: ignore[attr-defined]


def _copied(tensor: torch.Tensor, widen: bool = True) -> torch.Tensor:
    return tensor.detach().to(_CPU, torch.float64 if widen and tensor.is_floating_point() else tensor.dtype, copy=True)


def dtype_of(module: torch.nn.Module) -> torch.dtype:
    tensors = (*module.parameters(), *module.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.get_default_dtype())


class _CopyTensors(TorchFunctionMode):
    """Reaches the tensors in lists, dicts and plain attributes too, which `Module.to` leaves behind."""

    def __init__(self, widen: bool) -> None:
        super().__init__()
        self.widen = widen

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return _copied(args[0], self.widen).requires_grad_(args[0].requires_grad and args[0].is_leaf)
        return func(*args, **(kwargs or {}))


def private_copy(module: torch.nn.Module, widen: bool = True) -> torch.nn.Module:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    if empty := [name for name, tensor in tensors if tensor.is_meta]:
        raise ConversionError(f'{empty[0]} is on the "meta" device and has no values. Load the weights first.')
    # Given ready-made, because a subclass of Parameter may not know how to copy itself.
    ready = {id(p): torch.nn.Parameter(_copied(p, widen), p.requires_grad) for p in module.parameters()}
    try:
        with (
            _CopyTensors(widen),
            torch.no_grad(),
        ):  # else TorchScript's copies of its parameters are no leaves
            private = copy.deepcopy(module, ready)
    except TypeError as error:
        raise ConversionError(
            f"Conversion works on a copy, and the module cannot be copied: {error}. Remove that attribute first."
        ) from error
    _forget_optimisations(private)
    return private.to(_CPU, torch.float64 if widen else None).eval()


def _forget_optimisations(module: torch.nn.Module) -> None:
    """TorchScript that has run before caches a plan that detaches and fuses, and a copy shares that plan."""
    scripts: list[Any] = [part._c for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    methods = [script._get_method(name) for script in scripts for name in script._method_names()]
    # Any scripted function may be called from a forward. Other modules' methods are listed with them.
    unit: Any = torch.jit._state._python_cu
    functions = [
        f
        for f in unit.get_functions()
        if not any(isinstance(x.type(), torch.ClassType) for x in islice(f.graph.inputs(), 1))
    ]
    for code in (*methods, *functions):
        code._debug_flush_compilation_cache()


def _on_cpu(value: Any) -> Any:
    named = isinstance(value, str) and value.partition(":")[0] in ("cuda", "mps", "xpu")
    return _CPU if named or (isinstance(value, torch.device) and value.type != "meta") else value


def _model_is_asking() -> bool:
    """Whether the model's own code, rather than torch's or ours, made the call that a mode is handling."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(frame for frame in islice(frames, 1, None) if frame.f_code.co_name != "__torch_function__")
    return not caller.f_code.co_filename.startswith(MACHINERY)


class OnCpu(TorchFunctionMode):
    """Rewrites devices where Python names them: torch would try to start CUDA before any operator is dispatched.

    The model is told that its floats have `given`, its own dtype, so that an epsilon taken from that stays the same.
    """

    def __init__(self, given: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.given = given

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = dict(kwargs or {})
        if func == _READ_DTYPE and args[0].is_floating_point() and _model_is_asking():
            return self.given
        if func in (torch.nn.functional.rms_norm, torch.rms_norm):
            kwargs |= zip(("input", "normalized_shape", "weight", "eps"), args, strict=False)
            args, eps = (), kwargs.get("eps")
            computed_in = torch.float64 if self.given == torch.float64 else torch.float32
            kwargs["eps"] = torch.finfo(computed_in).eps if eps is None else eps
        if func is torch.Tensor.cuda:
            return args[0]
        if kwargs.get("device") is not None:
            kwargs["device"] = _CPU if isinstance(kwargs["device"], int) else _on_cpu(kwargs["device"])
        if func is torch.Tensor.to:
            args = (args[0], *(_CPU if type(value) is int else _on_cpu(value) for value in args[1:]))
        if func is torch.autograd.grad:
            kwargs["retain_graph"] = True  # the probes differentiate the energy again
        result = func(*args, **kwargs)
        if func in (torch.tensor, torch.as_tensor) and args and result.dtype == torch.float32:
            return func(args[0], **{**kwargs, "dtype": torch.float64})
        return result


class InFloat64(TorchDispatchMode):
    """Makes every floating-point operator compute in float64, a hard-coded `.float()` included."""

    def __init__(self) -> None:
        super().__init__()
        self._stand_ins: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64 if value.is_floating_point else value
        if isinstance(value, torch.device):
            return _on_cpu(value)
        if isinstance(value, torch.Tensor) and (_is_narrow(value) or value.device != _CPU):
            if value not in self._stand_ins:
                self._stand_ins[value] = _copied(value)
            return self._stand_ins[value]
        return value

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if func is torch.ops.aten.elu_backward.default and math.isclose(args[1] * args[3], 1, rel_tol=1e-7):
            args = (*args[:3], 1 / args[1], *args[4:])  # torch's gradient of CELU rounds this to float32
        result = func(*args, **kwargs)
        if not _is_narrow(result):
            return result
        # The default dtype came in: through a constructor, or through arithmetic on integers.
        if any(argument.name == "dtype" and argument.kwarg_only for argument in func._schema.arguments):
            return func(*args, **{**kwargs, "dtype": torch.float64})
        integers = (isinstance(a, torch.Tensor) and not (k == 0 and "where" in func.name()) for k, a in enumerate(args))
        return func(*(a.double() if cast else a for a, cast in zip(args, integers, strict=True)), **kwargs).double()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self.run(func, *tree_map(self.widen, (args, kwargs or {})))


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


@contextmanager
def plain_execution() -> Iterator[None]:
    """Gradients on, TorchScript unoptimised so that each run is the same, and the user's random state kept."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.jit.optimized_execution(False),
        torch.random.fork_rng(devices=[]),
    ):
        yield
