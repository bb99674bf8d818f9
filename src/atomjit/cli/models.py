"""List the named models: elements, cutoff, training data, licence and citation."""

import argparse

from atomjit.models.catalogue import CATALOGUE, NamedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    print("\n\n".join(map(_describe, CATALOGUE.values())))
    return 0


def _describe(model: NamedModel) -> str:
    return (
        f"{model.name}\n"
        f"  elements  {model.elements or 'as in the checkpoint'}\n"
        f"  cutoff    {f'{model.cutoff} Å' if model.cutoff else 'as in the checkpoint'}\n"
        f"  data      {model.training_data}\n"
        f"  licence   {model.licence}\n"
        f"  cite      {model.citation}\n"
        f"  SHA-256   {model.sha256 or 'not known, so not checked'}"
    )
