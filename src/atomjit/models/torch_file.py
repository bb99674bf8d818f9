"""Reading what `torch.save` wrote as data, without running its pickle."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from atomjit.models.formats import damaged
from atomjit.support.errors import ModelError

# Training settings hold NumPy arrays and scalars, which NumPy 1 pickled under other names.
_ARRAY, _SCALAR = np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]
_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    _ARRAY,
    _SCALAR,
    (_ARRAY, "numpy.core.multiarray._reconstruct"),
    (_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(code)) for code in "?ilqfdU"),
]


def read_torch_data(path: Path, offset: int = 0) -> Any:
    """The tensors and plain containers saved in a file, from byte `offset` on."""
    contents = io.BytesIO(path.read_bytes()[offset:])
    try:
        with torch.serialization.safe_globals(_NUMPY):
            return torch.load(contents, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} holds Python objects besides weights and settings, so it was not opened. If you trust it, "
            "open it with torch.load(weights_only=False) and save it again without them."
        ) from error
    except Exception as error:  # torch's reader fails in many ways on a damaged archive
        raise damaged(path) from error
