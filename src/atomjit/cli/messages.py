"""What a command says on standard error: plain lines, warnings included."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from atomjit.support.notes import Notes

_PLACE: ContextVar[str] = ContextVar("place", default="")


def say(text: str) -> None:
    tqdm.write(f"atomjit: {text}", file=sys.stderr)  # above the progress bar, if there is one


@contextmanager
def about(place: str) -> Iterator[None]:
    """Warnings raised in the block concern this input."""
    token = _PLACE.set(place)
    try:
        yield
    finally:
        _PLACE.reset(token)


def warn_about(place: str, *sentences: str) -> None:
    with about(place):
        for sentence in sentences:
            warnings.warn(sentence, stacklevel=2)


@contextmanager
def plain_warnings() -> Iterator[None]:
    notes = Notes(say)

    def show(message: Warning | str, *_: object, **__: object) -> None:
        place = _PLACE.get()
        notes.add(place, " ".join(str(message).removeprefix(f"{place}: ").split()))

    with warnings.catch_warnings():
        # Python would show only the first from each line of code. Appended, so that PYTHONWARNINGS still rules.
        warnings.simplefilter("always", UserWarning, append=True)
        warnings.showwarning = show
        try:
            yield
        finally:
            notes.finish()
