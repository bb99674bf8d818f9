"""Set up what converting a family of models needs, without changing your own packages."""

import argparse

from atomjit.models.families import FAMILIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", metavar="FAMILY", choices=FAMILIES, help=", ".join(FAMILIES))


def run(arguments: argparse.Namespace) -> int:
    from atomjit.models.install import install
    from atomjit.models.packages import added_folder

    family = FAMILIES[arguments.family]
    if added := install(family):
        print(f"{family.name} is ready. {len(added)} package(s) were put in {added_folder(family)}.")
    else:
        print(f"{family.name} is ready. Nothing had to be added.")
    return 0
