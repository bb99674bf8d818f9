"""Rows chosen by value. Each use gives what torch gives, whatever is chosen, or is refused."""

import jax
import numpy as np
import pytest
import torch
from ase import Atoms
from toys import CUTOFF, ELEMENTS, Pair, crystal, in_torch

import atomjit
from atomjit.interop import trace
from atomjit.interop.convert import capture
from atomjit.interop.faults import Missing
from atomjit.interop.lowering.registry import dtype_name
from atomjit.program.domains import Reads
from atomjit.program.evaluate import JAX, NUMPY, evaluate
from atomjit.program.graph import Counts, ordered
from atomjit.program.listing import verify
from atomjit.program.operators import Input
from atomjit.support.errors import ConversionError

# x is [7, 3] and w [3, 3]; m picks rows, in which alone r is positive and z below 3; i indexes rows.
RIGHT = """
x[m].sum(0); x[m].log_softmax(1).prod(0); x.T[:, m].sum(1); x[m.nonzero()[:, 0]].sum(); x[torch.where(m)].T @ x[m]
x.index_select(0, m.nonzero().view(-1)).sum(0); x.masked_select(m[:, None]).square().sum(); x[x > 0].sqrt().sum()
x[torch.where(x > 0)].sum(); x[(x > 0).nonzero()[:, 0]].sum(0); m.nonzero().sum(); (x[m] > 0).any(0) ^ (x[m] > 0).all(0)
(r[m].log()[:, None] * x[m] @ w).sum(0); (w[0] / r[m, None].sqrt()).sum(0); ((-400 * r[m]).exp() * w[0, 0]).sum()
(r.masked_fill(~m, torch.inf)[m, None] * w[0]).sum(0); w[z[m]].sum(0); (x[r > 0] * r[r > 0, None]).sum(0)
x.index_add(0, i[m], x[m] * r[m, None]); x.scatter_reduce(0, i[m, None].expand(-1, 3), x[m] + 0.1, "amax")
x.index_reduce(0, i[m], x[m], "mean", include_self=False); r.index_add(0, i[m], torch.ones(len(r[m])).double())
put(x, m, x[m] @ w); put(x, (m, 1), r[m].sqrt()); put(x, (slice(None), w[0] > 0), 2 * x[:, w[0] > 0])
put(x, x > 0, x[x > 0].log()); put(x, (6 - torch.arange(7))[m], x[m]); x.index_put((m,), x[m], accumulate=True)
r.masked_scatter(m, r[m].log()); x[m][x[m][:, 0] > 0].sum(0); x[m][x[m] > 0].log().sum()
put(x, m, put(x[m], r[m] > 1, (r[m][r[m] > 1, None] - 1).sqrt() * w[0])); put(x, m, put(x[m], x[m] > 0, 3))
x.index_add(0, i[m][r[m] > 1], x[m][r[m] > 1])
x.index_add(0, torch.cat([i[m], 6 - i[m]]), torch.cat([x[m], -x[m] / 2]))
x[m].view(-1).square().view(-1, 3).sum(0); x[m].T.reshape(-1).sum(); x[m].max(1).values.sum(); x[m].sort().values.sum(0)
x[m][torch.arange(len(x[m])), z[m]].sum(); x[m].softmax(0).square().sum(0); x[m].mean(0); x[m].amax(0); x[m].norm()
"""
REFUSED = """
x[m][0]; x[m][1:].sum(); x[m][-1]; x[m].cumsum(0).sum(); r[m].argmax(); x[m].flip(0).mul(x[m]).sum()
r[m].sort().values @ r[m]
(r[m] * torch.arange(len(r[m]))).sum(); (r[m][:, None] * r[m]).sum(); (r[m] * r[~m]).sum(); x[m][i].sum()
torch.cat([r[m], r[~m]]).sum(); (x[m].view(3, -1) * r[m]).sum(); (x[m].T.reshape(-1) * x[m].view(-1)).sum()
(r[m] > 1).nonzero().sum(); x.index_add(0, torch.cat([i, i[m]]), torch.cat([x, x[m]]))
"""


def cases(text):
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def arguments(seed, share):
    random = np.random.default_rng(seed)
    m = random.random(7) < share
    arrays = {"x": random.normal(size=(7, 3)), "w": random.normal(size=(3, 3)), "m": m, "i": random.integers(7, size=7)}
    return arrays | {"r": np.where(m, 1, -2) * random.uniform(0.2, 2, 7), "z": random.integers(3, size=7) + 9 * ~m}


def tensors_of(arrays):
    return {name: torch.tensor(array, requires_grad=array.dtype == float) for name, array in arrays.items()}


def traced(case, share):
    tracer, tensors = trace.Tracer(), tensors_of(arguments(0, share))
    for name, tensor in tensors.items():
        tracer.aliases.bind(tensor, Input(name)(shape=tuple(tensor.shape), dtype=dtype_name(tensor.dtype)))
    with trace.TracedCalls(tracer), tracer:
        result = eval(case, {**globals(), **tensors})
    node = tracer.output(result)
    if faults := tracer.faults + [n.op.fault for n in ordered(node) if isinstance(n.op, Missing)]:
        raise ConversionError(str(faults[0]))
    verify(node)
    return node


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("case", cases(RIGHT))
def test_values_and_gradients_match_torch_for_other_masks_than_the_traced_one(case):
    node = traced(case, share=0.5 * (len(case) % 2))  # half of the traces select nothing

    def total(floats, others):
        return jax.numpy.sin(1.0 * evaluate(node, JAX, Counts(0, 0, 0), floats | others)).sum()

    gradient = jax.jit(jax.grad(total), compiler_options={"xla_backend_optimization_level": 0})
    for seed, share in (1, 0.5), (2, 0.3), (3, 1), (4, 0):
        arrays = arguments(seed, share)
        tensors = tensors_of(arrays)
        if share == 0 and case in ("x[m].amax(0)", "x[m].mean(0)"):
            continue  # which torch does not define
        expected = eval(case, {**globals(), **tensors})
        np.testing.assert_allclose(evaluate(node, NUMPY, Counts(0, 0, 0), arrays), expected.detach(), atol=1e-12)
        if expected.requires_grad:
            wanted = torch.autograd.grad(expected.sin().sum(), [tensors[n] for n in "xwr"], materialize_grads=True)
            with jax.enable_x64():
                found = gradient({n: arrays[n] for n in "xwr"}, {n: arrays[n] for n in "miz"})
            for name, slope in zip("xwr", wanted, strict=True):
                np.testing.assert_allclose(found[name], slope, atol=1e-10)


@pytest.mark.parametrize("case", cases(REFUSED))
def test_what_sees_positions_among_the_selected_is_refused(case):
    with pytest.raises(ConversionError, match="positions among the selected"):
        traced(case, share=0.5)


@pytest.mark.parametrize(
    "use",
    [lambda r, kept: len(kept), lambda r, kept: kept.var(), lambda r, kept: r[: len(kept)].sum()],
    ids=["len", "var", "slice"],
)
def test_the_length_of_a_selection_is_refused_even_if_every_probe_keeps_all_rows(use):
    def finish(self, data, x):
        r = data.edge_vec.norm(dim=1)
        return x.sum(1) * use(r, r[r > 0.3])

    with pytest.raises(ConversionError, match=r"mask"):
        capture(Pair(finish), cutoff=CUTOFF, elements=ELEMENTS)


def shorter_cutoff_and_networks_by_element(self, data, x):
    r = data.edge_vec.norm(dim=1)
    senders, receivers = data.edge_index[:, r < 2.4]
    near = r[(r < 2.4).nonzero().squeeze(-1)]
    messages = x[senders].tanh() * (2.4 - near[:, None]) ** 2.5  # NaN for the other edges
    heavy = data.z[senders] > 1
    x = x.index_add(0, receivers[heavy], messages[heavy])
    x = x / (1 + torch.bincount(receivers, minlength=len(x)))[:, None]
    energies = x.new_zeros(len(x))
    for scale, number in enumerate([1, 8, 14], 1):
        if len(rows := x[data.z == number]):
            energies[data.z == number] = (scale * rows).tanh().sum(1)
    return energies


def test_padding_is_proved_through_selections():
    program = capture(Pair(shorter_cutoff_and_networks_by_element), cutoff=CUTOFF, elements=ELEMENTS, from_user=True)
    assert program.paddable and Reads.UNKNOWN not in program.output.domain.reads


def test_another_result_for_an_empty_selection_is_refused_though_no_probe_shows_it():
    def finish(self, data, x):
        far = data.edge_vec[data.edge_vec.norm(dim=1) > 1]  # only the lone atom has none, and its x is zero
        return x.sum(1) * (2 if len(far) else 1)

    with pytest.raises(ConversionError, match="empty selection"):
        capture(Pair(finish), cutoff=CUTOFF, elements=ELEMENTS, from_user=True)


def mean_of_near_edges(self, data, x):
    r = data.edge_vec.norm(dim=1)
    return x.sum(1) * r[r < 3.4].mean().nan_to_num()


@pytest.mark.slow
@pytest.mark.parametrize("finish", [shorter_cutoff_and_networks_by_element, mean_of_near_edges])
def test_a_model_that_selects_matches_torch_in_a_batch(finish):
    module = Pair(finish)
    structures = [crystal(9), Atoms("HO", [[0, 0, 0], [3, 0, 0]], cell=[20] * 3), crystal(5, seed=2)]
    results = atomjit.convert(module, cutoff=CUTOFF, elements=ELEMENTS).predict(structures)
    for atoms, result in zip(structures, results, strict=True):
        energy, forces = in_torch(module, atoms)
        assert result.energy == pytest.approx(energy, rel=1e-4, abs=1e-6)
        np.testing.assert_allclose(result.forces, forces, rtol=0, atol=1e-4 * np.abs(forces).max())
