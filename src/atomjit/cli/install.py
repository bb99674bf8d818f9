"""Set up what converting a family of models needs, without changing your own packages."""

import argparse

from atomjit.models.families import FAMILIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = list(dict.fromkeys(family.adapter for family in FAMILIES.values()))
    parser.add_argument("family", metavar="FAMILY", choices=names, help=", ".join(names))


def run(arguments: argparse.Namespace) -> int:
    from atomjit.models.install import install
    from atomjit.models.packages import added_folder

    changes = [
        f"{len(added)} package(s) were put in {added_folder(family)}."
        for family in FAMILIES.values()
        if family.adapter == arguments.family and (added := install(family))
    ]
    print(f"{arguments.family} is ready.", *changes or ["Nothing had to be added."])
    return 0
