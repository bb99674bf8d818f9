"""torch_geometric's SchNet, unmodified, on a periodic crystal. Its weights here are random."""

import torch
from ase.build import bulk
from torch_geometric.nn.models import SchNet

import atomjit


def forward(model, data):
    """SchNet asks its `interaction_graph` for edges and their lengths, so that is where ours go in."""
    original = model.interaction_graph
    del model.interaction_graph  # torch lets only a module replace a module
    model.interaction_graph = lambda positions, batch: (data.edge_index, data.edge_vec.norm(dim=1))
    try:
        return model(data.z, None, data.batch)[:, 0]
    finally:
        model.interaction_graph = original


def convert(model, elements, **options):
    return atomjit.convert(model, cutoff=model.cutoff, elements=elements, forward=forward, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    potential = convert(SchNet(cutoff=5.0), ["Na", "Cl"])
    print(potential.report)
    print(potential.predict([bulk("NaCl", "rocksalt", a=5.64)])[0].energy, "eV")
