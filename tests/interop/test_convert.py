import copy
import math
import re
import threading

import jax
import numpy as np
import pytest
import torch
from ase import Atoms
from torch_geometric.data import Data
from torch_geometric.utils import scatter, softmax
from toys import CUTOFF, ELEMENTS, Equivariant, Pair, assert_matches, crystal, in_torch

import atomjit
from atomjit.interop.lowering import LOWERINGS
from atomjit.kernels.cpu import convolution
from atomjit.potential.potential import engine_of
from atomjit.support.errors import ConversionError, ModelError


def convert(module, **options):
    return atomjit.convert(module, cutoff=CUTOFF, elements=ELEMENTS, **options)


def test_tensors_anywhere_in_the_module_and_functions_it_holds_convert():
    def finish(self, data, x):
        x = self.activation(x * self.plain + self.listed[1] * self.mapped["a"]["b"] + self.data.shift)
        return self.own(x).sum(1) if self.mode == "sum" else x.mean(1)

    module = Pair(
        finish,
        plain=torch.tensor([1.0, 2, 3, 4]),
        listed=[None, torch.ones(4, requires_grad=True) * 2],
        mapped={"a": {"b": torch.tensor(0.3)}},
        data=Data(shift=torch.arange(4.0)),
        activation=torch.sin,
        mode="sum",
        gain=torch.nn.Parameter(torch.tensor(1.5)),
    )
    module.own = lambda x: x * module.gain  # refers to the original, even in a copy
    potential = convert(module)
    assert_matches(potential, module, crystal())
    assert_matches(potential, module, crystal(seed=1))
    doubled = potential.with_params({**potential.params, "gain": 3.0})
    assert doubled.predict([crystal()])[0].energy == pytest.approx(2 * in_torch(module, crystal())[0], rel=1e-5)


def test_empty_parameters_never_reach_the_executable_and_integers_keep_their_type():
    def finish(self, data, x):
        exact = (self.large + data.z) % 7 + (data.z.int() * self.small) // 3  # wrong if either went through a float
        return torch.cat([x, x[:, :0] * self.empty], 1).sum(1) * exact / self.small + self.empty.sum()

    module = Pair(finish, empty=torch.nn.Parameter(torch.empty(0)))
    module.register_buffer("large", torch.tensor(2**55 + 1))
    module.register_buffer("small", torch.tensor([5], dtype=torch.int32))
    potential = convert(module)
    assert_matches(potential, module, crystal())
    assert "empty" not in potential.params
    assert all(array.size for array in jax.tree.leaves(engine_of(potential).network.weights))


def test_constructors_and_a_hard_coded_cuda_convert():
    def finish(self, data, x):
        on = self.where
        made = torch.ones(4, device=on) + torch.arange(4, device=torch.device(on)) + torch.tensor([0.1] * 4).to(on)
        x = x.cuda() if on != "cpu" else x
        return (x.float() * made.to(x) + torch.ones_like(x).to(on, torch.float32)).sum(1)

    potential = convert(Pair(finish, where="cuda:0"), dtype="float64")
    assert_matches(potential, Pair(finish, where="cpu"), crystal())
    assert max(comparison.forces for comparison in potential.report.comparisons) < 1e-12


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu"), jax.devices("cpu")[0]], ids=type)
def test_device_takes_names_and_objects(device):
    assert engine_of(convert(Pair(), device=device)).device == jax.devices("cpu")[0]


@pytest.mark.parametrize("device", ["cuda:99", torch.device("cuda", 99), "cpu:99", "tpu"], ids=str)
def test_an_absent_device_is_an_error(device):
    with pytest.raises(ModelError, match="There is no device"):
        convert(Pair(), device=device)


def test_sizes_read_in_python_hold_at_other_sizes():
    def finish(self, data, x):
        x = x + torch.arange(len(x))[:, None] * 0 + x.view(4 * len(x))[: 4 * len(x)].view(-1, 4)
        totals = scatter(x.sum(1), data.batch, reduce="mean")  # takes its size from batch.max()
        assert torch.isfinite(totals).all(), "a check is dropped, not refused"
        return totals * torch.bincount(data.batch) ** 0.5

    module = Pair(finish)
    potential = convert(module)
    assert engine_of(potential).program.paddable
    assert potential.predict([crystal()])[0].energies is None
    for count in (2, 12):
        assert_matches(potential, module, crystal(count))


@pytest.mark.parametrize(
    "finish",
    [
        lambda self, data, x: (x - x.mean(0)).square().sum(1),
        lambda self, data, x: x.sum() / math.sqrt(len(x)) * torch.tensor([float(len(data.edge_vec))]),
    ],
    ids=["pools over all atoms", "takes one structure"],
)
def test_a_model_that_padding_would_disturb_runs_unpadded(finish):
    module = Pair(finish)
    potential = convert(module)
    assert "runs unpadded" in str(potential.report)
    structures = [crystal(7), crystal(4)]
    for atoms, result in zip(structures, potential.predict(structures), strict=True):
        assert result.energy == pytest.approx(in_torch(module, atoms)[0], rel=1e-5)
    assert not potential.predict([Atoms("H")])[0].forces.any()
    atoms = structures[0]
    energy = potential.energy_fn(atoms)
    assert energy(potential.params, atoms.positions) == pytest.approx(in_torch(module, atoms)[0], rel=1e-5)
    assert np.isnan(energy(potential.params, atoms.positions * 1.05))  # some pair has crossed the cutoff


def test_standard_layers_and_torchscript_convert():
    def finish(self, data, x):
        x = self.layers(x)
        weights = softmax(x[data.edge_index[0]].sum(1), data.edge_index[1])
        return self.scripted(x + scatter(weights[:, None] * x[data.edge_index[0]], data.edge_index[1], reduce="max"))

    torch.manual_seed(0)
    layers = torch.nn.Sequential(
        torch.nn.BatchNorm1d(4), torch.nn.PReLU(), torch.nn.GroupNorm(1, 4), torch.nn.GRUCell(4, 4)
    )
    module = Pair(finish, layers=layers, scripted=torch.jit.script(torch.nn.Linear(4, 1))).eval()
    potential = convert(module)
    assert engine_of(potential).program.paddable and "scripted.weight" in potential.params
    assert_matches(potential, module, crystal())


class Remembering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(1)

    def forward(self, x):
        self.last = x.tanh() * 2
        return self.last.tanh() * x + x


def swish(x):
    return x * x.sigmoid() + 2 * x.tanh()


def test_a_module_that_has_been_called_converts_with_its_warm_torchscript_and_kept_results():
    def finish(self, data, x):
        self.kept = {"features": x, "data": data}
        return self.scripted(function(x)).sum(1)

    function = torch.jit.script(swish)
    module = Pair(finish, scripted=torch.jit.script(Remembering()))
    for _ in range(3):  # TorchScript optimises on a later call
        in_torch(module, crystal())
    kept = module.kept["features"]
    potential = convert(module)
    assert module.kept["features"] is kept and not kept.is_leaf
    assert_matches(potential, module, crystal())


@pytest.mark.slow
def test_celu_passes_the_check_in_float64():
    potential = convert(Pair(lambda self, data, x: torch.celu(x, 0.1).sum(1)), dtype="float64")
    assert max(comparison.forces for comparison in potential.report.comparisons) < 1e-12


def test_no_grad_and_detach_stop_the_gradient_as_in_torch():
    def finish(self, data, x):
        with torch.no_grad():
            gate = x.sigmoid()
        return (x * gate + x.detach() * x + x.data).sum(1)

    assert_matches(convert(Pair(finish)), Pair(finish), crystal())


def test_a_weight_that_python_reads_is_not_offered_for_training():
    module = Pair(
        lambda self, data, x: x.sum(1) * self.gain.item() * self.gain, gain=torch.nn.Parameter(torch.tensor(2.0))
    )
    potential = convert(module)
    assert_matches(potential, module, crystal())
    assert "gain" not in potential.params


@pytest.mark.parametrize(("by_element", "kernel"), [(False, "radial table"), (True, "radial table for each pair")])
def test_a_model_made_of_e3nn_parts_is_fused_unasked(by_element, kernel):
    module = Equivariant(by_element)
    potential = convert(module)
    assert f"2 convolution(s): fused CPU kernel, {kernel}" in str(potential.report)
    assert_matches(potential, module, crystal(9))


def test_report_gives_both_sizes_and_says_when_nothing_is_fused():
    report = str(convert(Pair(), dtype="float64").report)
    for words in ("5 atoms, padded", "11 atoms, padded and batched", "Nothing was fused"):
        assert words in report
    with pytest.raises(ModelError, match="no layer that can be fused"):
        convert(Pair(), kernel="fused", dtype="float64")


def test_report_says_what_was_not_fused():
    assert "per-edge layers: fused CPU kernel\n" in (report := str(convert(Pair()).report))
    assert "Not fused: under 1% of a step" in report
    report = str(convert(Pair(lambda self, data, x: x.repeat(1, 64).cumsum(1)[:, -1])).report)
    assert re.search(r"Not fused: about \d\d% of a step.* first: cumsum", report)


def test_the_module_and_torch_are_left_as_they_were():
    def finish(self, data, x):
        self.calls += 1
        return self.dropout(x).sum(1)

    module = Pair(finish, calls=torch.zeros(()), dropout=torch.nn.Dropout()).train()
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        convert(module)
    assert module.training and module.calls == 0
    assert all(p.dtype == torch.float32 and p.grad is None for p in module.parameters())
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert torch.equal(random_state, torch.get_rng_state()) and torch.get_default_dtype() == torch.float32


def branch(self, data, x):
    if x.abs().max() > 3:
        x = x / 2
    return x.sum(1)


def mask(self, data, x):
    return x.sum(1) + x[x[:, 0] > 0].cumsum(0).sum()


def distinct(self, data, x):
    return x.sum(1) * data.z.unique().sum()


def operators(self, data, x):
    x = torch.special.bessel_j0(x)
    return torch.lgamma(x + 3).hypot(x).sum(1)


def through_numpy(self, data, x):
    return x.sum(1) * torch.tensor(data.z.numpy())


def loop(self, data, x):
    return torch.stack([row.sum() for row in x])


def large_only(self, data, x):
    return x.sum(1) if len(x) < 5000 else x.mean(1)


def degree(self, data, x):
    return x.sum(1) * int(torch.bincount(data.edge_index[1]).max())


@pytest.mark.parametrize(
    ("finish", "words"),
    [
        (branch, ["if x.abs().max() > 3:", "torch.where"]),
        (mask, ["x[x[:, 0] > 0]", "positions among the selected"]),
        (distinct, ["data.z.unique()", "depends on a tensor's values"]),
        (operators, ["special_bessel_j0", "aten.lgamma", "aten.hypot", "return torch.lgamma"]),
        (through_numpy, ["data.z.numpy()"]),
        (loop, ["for row in x", "Replace Python loops"]),
        (large_only, ["len(x) < 5000"]),
        (degree, ["torch.bincount"]),
    ],
)
def test_a_refusal_names_the_function_file_and_line(finish, words):
    with pytest.raises(ConversionError) as refusal:
        convert(Pair(finish))
    for word in [*words, f"in {finish.__name__}", f'file "{__file__}", line ']:
        assert word in str(refusal.value)


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round() + x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def test_a_conversion_whose_forces_differ_is_refused():
    with pytest.raises(ConversionError, match="differs from its original"):
        convert(Pair(lambda self, data, x: WrongGradient.apply(x).sum(1)))


def test_a_conversion_whose_energies_differ_is_refused(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "tanh", LOWERINGS["sin"])
    with pytest.raises(ConversionError, match="other energies than PyTorch"):
        convert(Pair())


def test_a_kernel_that_differs_is_replaced_with_a_warning(monkeypatch, tmp_path):
    pack = convolution.pack
    monkeypatch.setenv("ATOMJIT_CACHE", str(tmp_path))
    monkeypatch.setattr(
        convolution, "pack", lambda spec, table, mixing, dtype: pack(spec, table, [1.01 * m for m in mixing], dtype)
    )
    module = Equivariant()
    with pytest.warns(UserWarning, match="runs on XLA(.|\n)*too large"):
        potential = convert(module)
    assert_matches(potential, module, crystal())


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        (Pair(lambda self, data, x: {"energy": x}), {}, "returned a dict.*forward="),
        (Pair(lambda self, data, x: x), {}, "one energy an atom"),
        (Pair(lambda self, data, x: data.positions), {}, "failed in PyTorch.*positions"),
        (Pair(lambda self, data, x: (-1 - x.abs()).log().sum(1)), {}, "NaN"),
        (Pair(lock=threading.Lock()), {}, "cannot be copied"),
        (Pair().to("meta"), {}, "Load the weights"),
        (Pair(), {"cutoff": float("nan")}, "cutoff must be"),
        (Pair(), {"elements": ["Xx"]}, "elements must list"),
        (Pair(), {"elements": "HO"}, "elements must list"),
    ],
)
def test_a_module_outside_the_contract_gets_a_clear_error(module, options, words):
    with pytest.raises(ConversionError, match=words):
        atomjit.convert(module, **{"cutoff": CUTOFF, "elements": ELEMENTS, **options})
