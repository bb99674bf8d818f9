"""List the named models: elements, cutoff, training data, licence and citation."""

import argparse

from atomjit.models.catalogue import CATALOGUE, NamedModel
from atomjit.support.errors import ModelError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="?", default="", help="list only the names or families that contain this")


def run(arguments: argparse.Namespace) -> int:
    text = arguments.text.lower()
    models = [model for model in CATALOGUE.values() if text in model.name or text in model.family.adapter]
    if not models:
        raise ModelError(f"No model's name or family contains {arguments.text!r}. 'atomjit models' lists them all.")
    print("\n\n".join(map(_describe, models)))
    return 0


def _describe(model: NamedModel) -> str:
    return (
        f"{model.name}\n"
        f"  set up    atomjit install {model.family.adapter}\n"
        f"  elements  {model.elements or 'as in the checkpoint'}\n"
        f"  cutoff    {f'{model.cutoff} Å' if model.cutoff else 'as in the checkpoint'}\n"
        f"  data      {model.training_data}\n"
        f"  licence   {model.licence}\n"
        f"  cite      {model.citation}\n"
        f"  SHA-256   {model.sha256 or 'not known, so not checked'}"
    )
