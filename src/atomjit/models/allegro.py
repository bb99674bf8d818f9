"""Allegro's layers as sparse arithmetic on components, each [rows, channels]. Its own tensor product is dense."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

Components = list[torch.Tensor]
Columns = Callable[[slice], torch.Tensor]


def with_sparse_allegro(energy: Any) -> Any:
    """A NequIP energy model with equal results. Other models, and Allegros of other releases, stay as they are."""
    layers: Any = dict(energy.named_children())
    allegro = layers.get("allegro")
    if type(allegro).__name__ != "Allegro_Module" or not hasattr(allegro, "avg_num_neighbors_norm"):
        return energy
    if not (hasattr(layers.get("tensor_embed"), "env_embed_linear") and allegro._env_weighter.alpha == 1):
        return energy
    return torch.nn.Sequential(*(layers | {"allegro": SparseAllegro(allegro, layers["tensor_embed"])}).values())


class SparseAllegro(torch.nn.Module):
    def __init__(self, allegro: Any, embedding: Any) -> None:
        super().__init__()
        self.allegro, self.embedding = allegro, embedding
        self.products = torch.nn.ModuleList(map(SparseProduct, allegro.tps))
        self.blocks = allegro.tps[0].irreps_in2.slices()  # of the harmonics

    def forward(self, data: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        allegro, receivers, atoms = self.allegro, data["edge_index"][0], len(data["atom_types"])
        harmonics, width = data[allegro.tensor_basis_in_field], allegro.num_scalar_features
        ones = {"atom_types": data["atom_types"], "node_features": harmonics.new_ones(atoms, 1)}
        norm = allegro.avg_num_neighbors_norm(ones)["node_features"]
        initial = _outputs(self.embedding.env_embed_linear, data[self.embedding.scalar_embedding_in_field])
        blocks = self._weighted(self.embedding._edge_weighter, harmonics, initial, 0)
        tensors = [part for block in blocks for part in block.unbind(1)]
        outputs = _outputs(allegro.first_layer_env_embed_projection, data[allegro.scalar_in_field])
        scalars = [outputs(slice(width))]
        for latent, product in zip(allegro.latents, self.products, strict=True):
            environment: Components = []
            for block in self._weighted(allegro._env_weighter, harmonics, outputs, width):
                total = block.new_zeros(atoms, *block.shape[1:]).index_add(0, receivers, block)
                environment += (total * norm[:, None])[receivers].unbind(1)
            tensors = product(tensors, environment)
            outputs = _outputs(latent, torch.cat([*scalars, tensors[0]], dim=1))
            scalars.append(outputs(slice(width)))
        return data | {allegro.scalar_out_field: torch.cat(scalars, dim=1)}

    def _weighted(self, weighter: Any, harmonics: torch.Tensor, outputs: Columns, start: int) -> Components:
        """[edges, 2l + 1, channels] for each l. The weights are a network's outputs from `start` on, by channel."""
        step = len(self.blocks) if weighter.weight_individual_irreps else 1
        return [
            harmonics[:, block, None] * outputs(slice(start + index % step, None, step))[:, None]
            for index, block in enumerate(self.blocks)
        ]


class SparseProduct(torch.nn.Module):
    def __init__(self, product: Any) -> None:
        super().__init__()
        left, paths, size = product.base_dim1, product.num_paths, product.base_dim_out
        table = product.w3j.reshape(paths, left, -1, size)  # with one column if it is diagonal
        self.weights = torch.nn.Parameter(product.weights.detach().reshape(-1, paths).T.contiguous())
        self.terms: list[dict[int, list[tuple[int, int, float]]]] = [defaultdict(list) for _ in range(size)]
        for path, i, j, k in table.nonzero().tolist():
            self.terms[k][path].append((i, i if product.w3j_is_ij_diagonal else j, table[path, i, j, k].item()))

    def forward(self, left: Components, right: Components) -> Components:
        weights = self.weights.unbind()

        def coupled(terms: list[tuple[int, int, float]]) -> torch.Tensor:
            return _sum([coefficient * (left[i] * right[j]) for i, j, coefficient in terms])

        return [_sum([weights[path] * coupled(terms) for path, terms in paths.items()]) for paths in self.terms]


def _sum(terms: Sequence[torch.Tensor]) -> torch.Tensor:
    return sum(terms[1:], terms[0])


def _outputs(network: Any, values: torch.Tensor) -> Columns:
    """Chosen outputs of a `ScalarMLPFunction`, made by their own columns of its last matrix where that is plain."""
    if not isinstance(network.mlp, torch.nn.Sequential) or network.bias:
        return lambda columns: network(values)[:, columns]
    layers: list[Any] = list(network.mlp)
    *hidden, last = layers
    for layer in hidden:
        values = layer(values)
    return lambda columns: values @ (last.weight * last.alpha)[:, columns]
