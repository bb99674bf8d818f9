"""Every lowering against torch: values, result dtypes and gradients, over shapes, dtypes and dims."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from atomjit.interop import trace
from atomjit.interop.faults import Missing
from atomjit.interop.lowering import LOWERINGS
from atomjit.interop.lowering.registry import dtype_name
from atomjit.program.evaluate import JAX, NUMPY, evaluate
from atomjit.program.graph import Counts, ordered
from atomjit.program.listing import verify
from atomjit.program.operators import Input

F = torch.nn.functional

# x and y have one shape; d is an axis, perhaps negative; i indexes x along d elementwise, and v as a vector;
# p is a permutation along d; m is a mask. Each line is a Python expression, so that it can name its own test.
CASES = """
x + y; x.add(y, alpha=2); x - y; 3 - x; x * y; x * 0.5; x / (y.abs() + 1); -x; x.abs(); x.sign(); x.sgn(); x**2; x**3
(x.abs() + 1)**y.double(); (x.abs() + 1)**-1.5; 2.0**x; x.div(y.abs() + 1, rounding_mode="floor")
x.detach() // 3; x % 3
x.div(3, rounding_mode="trunc"); x.fmod(3); torch.maximum(x, y); torch.minimum(x, y); torch.atan2(x, y.abs() + 1)
x.exp(); x.expm1(); (x.abs() + 1).log(); x.abs().log1p(); (x.abs() + 1).log2() + (x.abs() + 1).log10()
(x.abs() + 1).sqrt() + (x.abs() + 1).rsqrt() + (x.abs() + 1).reciprocal(); x.sin() + x.cos() + (x / 9).tan()
(x / 9).asin() + 2 * (x / 9).acos() + x.atan(); x.sinh() + x.cosh() + x.tanh(); x.erf() + 2 * x.erfc() + x.sigmoid()
x.asinh() + (x.abs() + 2).acosh() + (x / 9).atanh(); x.floor() + 2 * x.ceil() + 4 * x.trunc() + 8 * x.round()
x.round(decimals=1); (x == y) ^ (x != 1) ^ (x < y) ^ (x <= 0.5) ^ (x > i) ^ (x >= 0); x.isnan() | ~(1 / x).isinf() & m
x.logical_and(y).logical_xor(x.logical_or(m)).logical_xor(y.logical_not())
torch.where(m, x, y); torch.where(m, x, 0.5)
x.masked_fill(m, 2); x.clamp(-1, 1); x.clamp(min=y); x.clamp_min(0) + 2 * x.clamp_max(0.5); F.hardtanh(x); x.relu()
F.leaky_relu(x, 0.2); F.silu(x); F.softplus(400 * x); F.softplus(x, 2, 1); F.elu(400 * x) + F.selu(x) + F.celu(x, 2)
F.mish(x); F.gelu(x) + F.gelu(x, approximate="tanh"); F.logsigmoid(x); torch.sinc(x + 0.1); x.lerp(y, 0.3)
x.addcmul(x, y); x.nan_to_num(); F.normalize(x, dim=d); x.logsumexp(d); x.to(torch.int32) * i; x.float() + m; i + 0.5
torch.zeros(x.shape) + torch.ones(x.shape, dtype=torch.int32) + torch.full(x.shape, 0.1) + x
torch.zeros_like(x) + torch.ones_like(i) + torch.full_like(x, 3) + x.new_zeros(1) + x.new_ones(1) + x.new_full((1,), 2)
torch.empty(x.shape).fill_(2) + torch.empty_like(x).zero_() + x.new_empty(x.shape).copy_(y); x * torch.tensor(0.1)
torch.arange(len(x)); torch.arange(1, 9, 2.5); torch.eye(len(x), 3); torch.linspace(0, 1, 4); x * x.detach(); x.clone()
x.reshape(-1); x.unsqueeze(d); x.squeeze(d); x.squeeze(); x[None].expand(2, *x.shape); x.transpose(d, 0)
x.flatten().t()
x.movedim(d, -1); x[1:]; x[..., -2::2]; x[5:2]; x.select(d, -1); x.narrow(d, 1, 1); torch.cat(x.split(2, d)[::-1], d)
x.split([1, x.shape[d] - 1], d)[1]; x.unbind(d)[-1]; x.diagonal(1, 0, -1); x.diagonal(-1); x.flip(d); x.roll(1, d)
x.slice_scatter(y.narrow(d, 0, 1), d, -1); x.select_scatter(y.select(d, 0), d, -1); torch.cat([x, i, x.new_empty(0)], d)
torch.stack([x, y], d); x.repeat(2, *[1] * (x.ndim - 1), 2); x.repeat_interleave(2, d)
x.repeat_interleave(torch.arange(x.shape[d]), d); F.pad(x, (2, -1), value=3)
F.group_norm(x, 2, y[0, :, 0], y[1, :, 0]); F.batch_norm(x, y[0, :, 0].detach(), y[1, :, 0].detach() + 3); x.exp2()
x.tril(); torch.diag_embed(x); torch.linalg.cross(x[..., :3], y[..., :3]); F.one_hot(i, 5); x.sum()
x.sum(d, keepdim=True)
m.sum(d); x.prod(d); x.mean(d); x.any(d); x.all(); x.amax(d); x.amin((0, -1)); x.max()
x.min(); x.max(d).values; x.min(d, keepdim=True).indices; x.argmax(d); x.argmin(); x.cumsum(d); x.cumprod(d); x.var(d)
torch.var_mean(x, d, correction=0)[0]; (x + i).std(); x.norm(dim=d); x.norm(1); x.norm(3, d); x.norm(0); x.softmax(d)
x.norm(float("inf"), d); x.log_softmax(d); F.layer_norm(x, x.shape[-1:], y.flatten()[: x.shape[-1]])
x.sort(dim=d, stable=True).values; x.argsort(dim=d, descending=True, stable=True); (x + p / 99).topk(1, d).values
x @ y.mT; x.flatten() @ y.flatten(); x.flatten(1) @ y[0].flatten(); F.linear(x, y.flatten(0, -2), y[..., 0].flatten())
torch.baddbmm(x[..., :1], x, y.mT, beta=2, alpha=3); torch.einsum("...a,...b->...ab", x, y)
x.index_select(d, v); F.embedding(i, x.movedim(d, 0).flatten(1), padding_idx=0); x.gather(d, i); x.gather(d, i[:1])
x.gather(d, e); x.scatter(d, p, y); x.scatter(d, i, 2); x.scatter_add(d, i, y); x.scatter_add(d, e, y)
x.scatter_reduce(d, e, y, "mean"); x.scatter_reduce(d, i, y, "mean", include_self=False)
x.scatter_reduce(d, e, y + 9, "amax", include_self=False); x.scatter_reduce(d, i, y - 0.1, "amin")
x.index_add(d, v, y, alpha=2); x.index_fill(d, v, 3); x.index_copy(d, torch.arange(x.shape[d]).flip(0), y)
x.index_reduce(d, v, y, "mean", include_self=False); x.movedim(d, 0)[v - 1]; x.movedim(d, -1)[..., i]
x[:, v % 2, v % 2 - 1]; x[v % 2, :, v[:, None] % 2]; x[torch.arange(3).double().new_tensor([1] * len(x)) > 0]
x.movedim(d, 0).index_put((v,), y.movedim(d, 0), accumulate=True); put(x, (slice(None), [0, -1]), y[:, :2])
put(x, m, 3); put(x, (slice(None), m[0]), 3); put(x, (..., slice(1, None)), y[..., :-1]); put(x, 0, y[-1])
through(x, lambda t: t.transpose(d, 0)[-1].mul_(y.transpose(d, 0)[0])); through(x, lambda t: t.view(-1)[::2].add_(1))
through(x, lambda t: t.diagonal().zero_()); through(x, lambda t: t.narrow(d, 0, 1).copy_(y.narrow(d, -1, 1)))
through(x, lambda t: t.unsqueeze_(0).relu_()); through(x, lambda t: F.silu(t[0], inplace=True)); stale(x, y)
torch.add(x.detach(), i, out=torch.empty(0, dtype=torch.float64))
"""
CASES = [case.strip() for line in CASES.splitlines() for case in line.split(";") if case.strip()]


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def through(x, change):
    x = x.clone()
    change(x)
    return x


def stale(x, y):
    """A view made before its base changes must show the change."""
    x = x.clone()
    view = x[-1:]
    x += y
    return view * 1


def arguments(shape, dim, dtype, seed):
    random = np.random.default_rng(seed)
    dim = dim % (2 * len(shape)) - len(shape)
    length = shape[dim]
    # Halves, so that ties and exact zeros test the gradients at kinks.
    x, y = (torch.tensor(random.integers(-4, 5, shape) / 2).to(dtype) for _ in range(2))
    tensors = {
        "x": x.requires_grad_(dtype.is_floating_point),
        "y": y.requires_grad_(dtype.is_floating_point),
        "i": torch.tensor(random.integers(max(length, 1), size=shape)),
        "v": torch.tensor(random.integers(max(length, 1), size=length)),
        "p": torch.tensor(random.random(shape).argsort(dim)),
        "m": torch.tensor(random.random(shape) < 0.5),
    }
    return tensors, dim


def run(case, tensors, dim):
    x = tensors["x"]
    expanded = tensors["v"].view([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]).expand_as(x)
    return eval(case, {**globals(), **tensors, "d": dim, "e": expanded})


def traced(case, tensors, dim):
    tracer = trace.Tracer()
    for name, tensor in tensors.items():
        tracer.aliases.bind(tensor, Input(name)(shape=tuple(tensor.shape), dtype=dtype_name(tensor.dtype)))
    with trace.TracedCalls(tracer), tracer:
        result = run(case, tensors, dim)
    node = tracer.node(result)
    assert not tracer.faults + [n.op.fault for n in ordered(node) if isinstance(n.op, Missing)]
    verify(node)
    return node


@pytest.fixture(autouse=True)
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("case", CASES)
def test_lowering_matches_torch(case):
    ran = SimpleNamespace(values=0, gradients=0)

    @settings(max_examples=8, suppress_health_check=list(HealthCheck))
    @given(
        shape=st.lists(st.sampled_from([3, 2, 1, 0, 4]), min_size=1, max_size=3).map(tuple),
        dim=st.integers(0, 5),
        dtype=st.sampled_from([torch.float64, torch.int64, torch.int32, torch.bool]),
        seed=st.integers(0, 99),
    )
    @example(shape=(2, 4, 3), dim=1, dtype=torch.float64, seed=0)
    @example(shape=(3, 0, 3), dim=4, dtype=torch.float64, seed=0)
    @example(shape=(3, 4), dim=3, dtype=torch.int64, seed=0)
    def check(shape, dim, dtype, seed):
        tensors, dim = arguments(shape, dim, dtype, seed)
        try:
            expected = run(case, tensors, dim)
        except (RuntimeError, IndexError, NotImplementedError, ValueError):
            assume(False)
        node = traced(case, tensors, dim)
        arrays = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
        found = evaluate(node, NUMPY, Counts(0, 0, 0), arrays)
        assert node.dtype == dtype_name(expected.dtype)
        np.testing.assert_allclose(found, expected.detach().double().numpy(), rtol=1e-7, atol=1e-12, strict=False)
        assert found.shape == expected.shape
        ran.values += 1
        # Each shape costs JAX a compilation, so it gets the first two, of which one is empty.
        if ran.gradients < 2:
            ran.gradients += 1
            check_in_jax(node, arrays, tensors, expected)

    check()
    assert ran.values and ran.gradients


def check_in_jax(node, arrays, tensors, expected):
    weights = np.random.default_rng(1).normal(size=expected.shape)
    varying = {name: arrays[name] for name in "xy" if tensors[name].requires_grad}

    def weighted(varying):
        value = evaluate(node, JAX, Counts(0, 0, 0), {**arrays, **varying})
        return (value * weights).sum(), value

    with jax.enable_x64():
        differentiate = jax.jit(
            jax.grad(weighted, has_aux=True), compiler_options={"xla_backend_optimization_level": 0}
        )
        gradients, found = jax.device_get(differentiate(varying))
    np.testing.assert_allclose(found, expected.detach().double().numpy(), rtol=1e-7, atol=1e-12)
    if expected.requires_grad:
        wanted = torch.autograd.grad(
            expected, [tensors[n] for n in varying], torch.tensor(weights), materialize_grads=True
        )
        for name, gradient in zip(varying, wanted, strict=True):
            np.testing.assert_allclose(gradients[name], gradient.numpy(force=True), rtol=1e-7, atol=1e-12)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_the_cases_reach_every_lowering(monkeypatch):
    reached, look_up = set(), trace._lowering
    monkeypatch.setattr(trace, "_lowering", lambda func: reached.add(look_up(func)) or look_up(func))
    for case in CASES:
        traced(case, *arguments((2, 4, 3), 1, torch.float64, 0))
    # bincount is lowered only for a model's own index arrays, so the conversion tests have it.
    assert [name for name, lowering in LOWERINGS.items() if lowering not in reached] == ["bincount"]
