import string
from itertools import product

from atomjit.support.notes import Notes


def lines_for(sentences):
    lines = []
    notes = Notes(lines.append)
    for index, sentence in enumerate(sentences):
        notes.add(f"file {index}", sentence)
    notes.finish()
    return lines


def test_a_flood_of_one_kind_is_counted_and_does_not_hide_another():
    flood = [f"Atoms {k} (Li) and {k + 1} ({'Cl' if k % 2 else 'O'}) are {k / 1e4} Å apart." for k in range(10_000)]
    *examples, other, count = lines_for([*flood, "The charge is ignored."])
    assert examples == [f"file {k}: {flood[k]}" for k in range(5)]
    assert other == "file 10000: The charge is ignored."
    assert count.startswith("9,995 more") and count.endswith("file 9; ...")


def test_endless_kinds_are_bounded_too():
    assert len(lines_for(map("".join, product(string.ascii_lowercase, repeat=2)))) < 50
