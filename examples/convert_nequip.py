"""A NequIP model from the `nequip` package, unmodified. Usage: convert_nequip.py MODEL.ckpt MODEL.atomjit"""

import sys

import torch
from ase.data import atomic_numbers

import atomjit


def convert(model, **options):
    """`model` is an uncompiled GraphModel in eV and Å, whose type names are chemical symbols."""
    types = torch.zeros(119, dtype=torch.long)
    for index, symbol in enumerate(model.type_names):
        types[atomic_numbers[symbol]] = index

    def forward(model, data):
        senders, receivers = data.edge_index
        inputs = {
            "atom_types": types[data.z],
            "edge_index": torch.stack([receivers, senders]),  # NequIP lists the receivers first
            "edge_vectors": data.edge_vec,
            "batch": data.batch,
            "num_atoms": data.ptr.diff(),
        }
        energy_model = model.model.func  # inside the wrapper that differentiates it
        return energy_model(inputs)["atomic_energy"][:, 0]

    cutoff = float(model.metadata["r_max"])
    return atomjit.convert(model, cutoff=cutoff, elements=model.type_names, forward=forward, **options)


if __name__ == "__main__":
    from nequip.model.saved_models.load_utils import load_saved_model
    from nequip.utils.global_state import set_global_state

    source, output = sys.argv[1:]
    set_global_state()
    potential = convert(load_saved_model(source).eval())
    print(potential.report)
    potential.save(output)
