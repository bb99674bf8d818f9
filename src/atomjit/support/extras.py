"""Optional dependencies."""

from importlib.util import find_spec

from atomjit.support.errors import MissingExtraError


def require(extra: str, purpose: str, *packages: str) -> None:
    """Check, without importing them, that the packages of an extra are installed."""
    for package in packages:
        if find_spec(package) is None:
            raise MissingExtraError(f'{purpose} needs {package}. Install it with: pip install "atomjit[{extra}]"')
