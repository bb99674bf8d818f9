"""Warnings about many inputs, in a bounded number of lines."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

_MOST_KINDS = 30  # any further ones count as one
_MOST_OF_A_KIND = 5
# What differs between sentences of one kind: quotations, brackets, and words that are not plain lower case.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\([^)]*\)|\S*[A-Z\d/]\S*""")


@dataclass
class _Kind:
    said: list[str] = field(default_factory=list)
    unsaid: int = 0
    unsaid_places: list[str] = field(default_factory=list)  # the first few


class Notes:
    """Says a sentence once, and a few of each kind. `finish` accounts for the rest."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._kinds: dict[str, _Kind] = {}

    def add(self, place: str, *sentences: str) -> None:
        for sentence in sentences:
            key = _PARTICULARS.sub("", sentence)
            if key not in self._kinds and len(self._kinds) >= _MOST_KINDS:
                key = ""
            kind = self._kinds.setdefault(key, _Kind())
            if sentence not in kind.said and len(kind.said) < _MOST_OF_A_KIND:
                kind.said.append(sentence)
                self._say(f"{place}: {sentence}" if place else sentence)
                continue
            kind.unsaid += 1
            if place and place not in kind.unsaid_places and len(kind.unsaid_places) < _MOST_OF_A_KIND:
                kind.unsaid_places.append(place)

    def finish(self) -> None:
        for kind in self._kinds.values():
            if kind.unsaid:
                opening, places = " ".join(kind.said[0].split()[:4]), "; ".join(kind.unsaid_places)
                where = f", for {places}" + "; ..." * (kind.unsaid > len(kind.unsaid_places)) if places else ""
                self._say(f'{kind.unsaid:,} more warning(s) like "{opening} ..."{where}')
