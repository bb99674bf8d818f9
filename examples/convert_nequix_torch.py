"""The Nequix authors' NequixTorch, unmodified. Usage: convert_nequix_torch.py MODEL.pt MODEL.atomjit

`atomjit.load` reads these checkpoints directly. This shows how to adapt a module that wants positions, shifts and a
cell, and whose forward calls torch.autograd.grad.
"""

import sys

import torch
from ase.data import chemical_symbols

import atomjit


def convert(model, numbers, **options):
    """`numbers` are the atomic numbers that it was trained on."""
    species = torch.zeros(119, dtype=torch.long)
    species[sorted(numbers)] = torch.arange(len(numbers))

    def forward(model, data):
        # With every atom at the origin of a unit cube, each edge's shift is its whole vector.
        positions = data.edge_vec.new_zeros(len(data.z), 3)
        cell = torch.eye(3, dtype=positions.dtype).repeat(data.num_graphs, 1, 1)
        energies, _, _ = model(species[data.z], positions, data.edge_vec, data.edge_index, cell, None, None, data.batch)
        return energies

    elements = [chemical_symbols[number] for number in numbers]
    return atomjit.convert(model, cutoff=model.cutoff, elements=elements, forward=forward, **options)


if __name__ == "__main__":
    from nequix.torch_impl.model import load_model

    source, output = sys.argv[1:]
    module, config = load_model(source)
    potential = convert(module.eval(), config["atomic_numbers"])
    print(potential.report)
    potential.save(output)
