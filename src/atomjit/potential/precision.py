"""The JAX settings that our code is written for, whatever the application has chosen."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

Value = TypeVar("Value")

_SETTINGS: tuple[Any, ...] = (jax.enable_x64, jax.numpy_rank_promotion, jax.numpy_dtype_promotion)
with jax.enable_x64(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
    _OURS = [setting.get_local() for setting in _SETTINGS]


def with_jax_defaults(function: Callable[..., Value], *arguments: Any) -> Value:
    """Call with 64-bit arrays and standard promotion, on this thread only.

    This is no context manager, because Ctrl-C during a native call is raised as `__exit__` begins, and skips it.
    """
    theirs = [setting.get_local() for setting in _SETTINGS]
    try:
        _apply(_OURS)
        result = function(*arguments)
        _apply(theirs)
    except BaseException:  # unlike `finally`, this also covers an interruption of the line above
        _apply(theirs)
        raise
    return result


def _apply(values: list[Any]) -> None:
    for setting, value in zip(_SETTINGS, values, strict=True):
        setting.set_local(value)
