"""Settings for processes that atomjit owns: its commands and their workers. The library never calls this."""

import os

from threadpoolctl import threadpool_limits


def configure_process(threads: int | None) -> None:
    """Size XLA's thread pool. It has no effect once JAX has run something."""
    if threads is not None:
        os.environ["PJRT_NPROC"] = str(threads)
        threadpool_limits(threads)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
