"""Refusing work that cannot fit, before the operating system kills the process for trying."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from atomjit.support.errors import TooLargeError

_ALWAYS_FITS = 1 << 26
_CGROUPS = Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def _control_group_limits() -> Iterator[int]:
    """Slurm and containers limit a job's memory this way."""
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in _LIMIT_FILES:
            mount, name = _LIMIT_FILES[controller]
            own = Path(group.lstrip("/"))
            for path in (_CGROUPS / mount / folder / name for folder in (own, *own.parents)):
                if path.exists() and (text := path.read_text().strip()).isdigit():
                    yield int(text)


def free_bytes(device: Any = None) -> int:
    if device is not None and (stats := device.memory_stats()) and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _control_group_limits())])


def require_memory(needed: int, what: str, device: Any = None) -> None:
    if needed > _ALWAYS_FITS and needed > (free := free_bytes(device)):
        raise TooLargeError(
            f"{what} needs at least {needed / 2**30:,.1f} GiB of memory, and {max(free, 0) / 2**30:,.1f} GiB are free. "
            "Use a smaller structure, or a machine with more memory."
        )
