"""Random inputs of given sizes, for tracing."""

from collections.abc import Sequence

import numpy as np

from atomjit.program.graph import Counts
from atomjit.structures.triplets import list_triplets


def random_inputs(
    counts: Counts, numbers: Sequence[int], cutoff: float, angle_cutoff: float | None
) -> dict[str, np.ndarray]:
    """A graph that, like every padded batch, uses its last atom, edge and structure."""
    random = np.random.default_rng(counts)
    cuts = np.sort(random.choice(np.arange(1, counts.atoms), counts.structures - 1, replace=False))
    ptr = np.array([0, *cuts, counts.atoms])
    batch = np.repeat(np.arange(counts.structures), np.diff(ptr))

    # Edges come in pairs, but for the last one or two, which are their own reverses as padding is.
    pairs = (counts.edges - 1) // 2
    one = random.integers(counts.atoms, size=pairs)
    other = random.integers(ptr[batch[one]], ptr[batch[one] + 1])
    last = np.full(counts.edges - 2 * pairs, counts.atoms - 1)
    senders, receivers = np.concatenate([one, other, last]), np.concatenate([other, one, last])
    reverse = np.r_[pairs : 2 * pairs, :pairs, 2 * pairs : counts.edges]
    vectors = random.normal(size=(counts.edges, 3))
    vectors *= cutoff * random.uniform(0.3, 0.99, (counts.edges, 1)) / np.linalg.norm(vectors, axis=1)[:, None]
    vectors[pairs : 2 * pairs] = -vectors[:pairs]
    order = np.argsort(receivers, kind="stable")
    senders, receivers, vectors = senders[order], receivers[order], vectors[order]

    edges = np.arange(counts.edges)
    slots = np.minimum(edges - np.searchsorted(receivers, receivers), counts.slots - 1)
    dense = np.full((counts.atoms, counts.slots), -1)
    dense[receivers, slots] = edges
    inputs = {
        "z": random.choice(numbers, counts.atoms),
        "edge_index": np.stack([senders, receivers]),
        "edge_vec": vectors,
        "batch": batch,
        "ptr": ptr,
        "edge_reverse": np.argsort(order)[reverse[order]],
        "neighbour_edges": dense % counts.edges,
        "neighbour_mask": dense >= 0,
        "edge_slot": slots,
        "charge": random.integers(0, 2, counts.structures),
        "spin": random.integers(1, 3, counts.structures),
    }
    if angle_cutoff is not None:
        listed = list_triplets(receivers, edges)
        chosen = listed[np.sort(random.integers(len(listed), size=counts.triplets - 1))]
        inputs["triplet_index"] = np.vstack([chosen, edges[[-1, -1]]]).T.copy()
    return inputs
