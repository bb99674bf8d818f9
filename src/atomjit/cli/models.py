"""List the named models: elements, cutoff, training data, licence and citation."""

import argparse

from atomjit.models.catalogue import CATALOGUE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    entries = [
        f"{model.name}\n"
        f"  elements  {model.elements}\n"
        f"  cutoff    {model.cutoff} Å\n"
        f"  data      {model.training_data}\n"
        f"  licence   {model.licence}\n"
        f"  cite      {model.citation}"
        for model in CATALOGUE.values()
    ]
    print("\n\n".join(entries))
    return 0
