import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of checkpoints and reference data that lies beside the checkout."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs the reference data in {SHARED}")
    os.environ["ATOMJIT_MODELS"] = str(SHARED / "models")
    return SHARED


@functools.cache
def _load(name, **options):
    from atomjit import load

    return load(name, **options)


@pytest.fixture(scope="session")
def sevennet():
    return _load("sevennet-0")


@pytest.fixture(scope="session")
def nequix(shared):
    return _load("nequix-mp-1")


@pytest.fixture(scope="session", params=["sevennet-0", "nequix-mp-1"])
def family(request):
    """The name of one model from each family."""
    if request.param.startswith("nequix"):
        request.getfixturevalue("shared")
    return request.param


@pytest.fixture(scope="session")
def potential(family):
    return _load(family)


@pytest.fixture(scope="session")
def potential64(family):
    return _load(family, dtype="float64")
