import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.ode import odeint
from toys import CUTOFF, ELEMENTS, Equivariant, Pair, crystal, in_torch

import atomjit
from atomjit.potential.potential import engine_of
from atomjit.potential.report import compare_with_probes
from atomjit.support.errors import ModelError

ATOMS = crystal()


@pytest.fixture(scope="module")
def pair():
    module = Pair(lambda self, data, x: self.activation(x).sum(1), activation=torch.sin, label="text")
    return atomjit.convert(module, cutoff=CUTOFF, elements=ELEMENTS, dtype="float64")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def test_energy_forces_and_stress_match_the_calculator(sevennet):
    energy, (expected,) = sevennet.energy_fn(ATOMS), sevennet.predict([ATOMS])

    def strained(params, positions, strain):
        return energy(params, positions + positions @ strain, ATOMS.cell.array + ATOMS.cell.array @ strain)

    value, (gradient, virial) = jax.value_and_grad(strained, (1, 2))(
        sevennet.params, ATOMS.positions, jnp.zeros((3, 3))
    )
    assert value == pytest.approx(expected.energy, abs=1e-4)
    np.testing.assert_allclose(-gradient, expected.forces, atol=2e-4)
    np.testing.assert_allclose(
        virial.ravel()[np.array([0, 4, 8, 5, 2, 1])] / ATOMS.get_volume(), expected.stress, atol=2e-5
    )


def test_it_is_a_pytree_of_arrays_and_new_weights_do_not_retrace(pair, x64):
    traces = []

    @jax.jit
    def call(energy, params, positions):
        traces.append(1)
        return energy(params, positions)

    energy, moved = pair.energy_fn(ATOMS), ATOMS.copy()
    moved.rattle(0.01)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((energy, pair.params)))
    first = call(energy, pair.params, ATOMS.positions)
    assert call(energy, jax.tree.map(lambda w: 2 * w, pair.params), ATOMS.positions) != first
    assert call(pair.energy_fn(moved), pair.params, moved.positions) == pytest.approx(pair.predict([moved])[0].energy)
    assert len(traces) == 1


def test_jvp_and_vmap_of_weight_gradients(pair, x64):
    energy, params = pair.energy_fn(ATOMS), pair.params
    gradient = jax.jit(lambda p: jax.grad(energy)(p, ATOMS.positions))
    direction = jax.tree.map(jnp.cos, params)
    stacked = jax.tree.map(lambda w, d: jnp.stack([w + 1e-5 * d, w - 1e-5 * d]), params, direction)
    either_side, tangent = jax.vmap(gradient)(stacked), jax.jvp(gradient, (params,), (direction,))[1]
    for name, (above, below) in either_side.items():
        np.testing.assert_allclose(tangent[name], (above - below) / 2e-5, atol=1e-7)
    assert np.abs(tangent["radial.weight"]).max() > 0.01


def test_weight_gradient_through_odeint(pair, x64):
    def velocity(positions, time, energy, params):
        return -jax.grad(energy, 1)(params, positions)

    @jax.jit
    def spread(params, energy):
        path = odeint(
            velocity, jnp.asarray(ATOMS.positions), jnp.array([0, 0.05]), energy, params, rtol=1e-10, atol=1e-10
        )
        return ((path[1] - path[0]) ** 2).sum()

    energy, params = pair.energy_fn(ATOMS), pair.params
    above, below = ({**params, "radial.bias": params["radial.bias"].at[0].add(h)} for h in (1e-4, -1e-4))
    numerical = float(spread(above, energy) - spread(below, energy)) / 2e-4
    assert jax.grad(spread)(params, energy)["radial.bias"][0] == pytest.approx(numerical, rel=1e-4)


def test_it_is_right_within_the_skin_and_nan_beyond(pair, x64):
    energy, moved = pair.energy_fn(ATOMS), ATOMS.copy()
    moved.positions[0] += [0.3, 0.2, 0.1]
    moved.set_cell(moved.cell * 0.99, scale_atoms=True)
    assert energy(pair.params, moved.positions, moved.cell.array) == pytest.approx(pair.predict([moved])[0].energy)
    assert np.isnan(energy(pair.params, ATOMS.positions * 0.7, ATOMS.cell.array * 0.7))
    moved.positions[0] += 1
    assert np.isnan(energy(pair.params, moved.positions))
    assert np.isnan(jax.grad(energy, 1)(pair.params, moved.positions)).any()


def test_float64_is_never_silently_rounded(pair):
    with pytest.raises(ModelError, match="enable_x64"):
        pair.energy_fn(ATOMS)


def test_donating_params_leaves_the_potential_whole(pair, x64):
    before, params = pair.predict([ATOMS])[0].energy, pair.params
    jax.jit(lambda p: jax.tree.map(lambda w: w + 1, p), donate_argnums=0)(params)
    assert params["radial.bias"].is_deleted() and not pair.params["radial.bias"].is_deleted()
    assert pair.predict([ATOMS])[0].energy == before


def test_with_params_rebuilds_the_tables_without_compiling(tmp_path):
    module = Equivariant()
    potential = atomjit.convert(module, cutoff=CUTOFF, elements=ELEMENTS)
    compare_with_probes(engine_of(potential))  # a check read from the cache leaves the executables on disk
    changed = potential.with_params(jax.tree.map(lambda w: 1.02 * w, potential.params))
    assert engine_of(changed).compilations == 0
    assert changed.fingerprint != potential.fingerprint
    assert potential.predict([ATOMS])[0].energy == pytest.approx(in_torch(module, ATOMS)[0], abs=1e-6)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter *= 1.02
    changed.save(tmp_path / "changed.atomjit")
    for one in changed, atomjit.load(tmp_path / "changed.atomjit"):
        np.testing.assert_allclose(one.predict([ATOMS])[0].forces, in_torch(module, ATOMS)[1], atol=1e-6)


def test_with_params_refuses_other_names_shapes_and_nan(pair):
    params = jax.device_get(pair.params)
    for change, words in ({"extra": 1}, "extra"), ({"radial.bias": 1}, "shape"), ({"radial.bias": [np.nan] * 4}, "NaN"):
        with pytest.raises(ModelError, match=words):
            pair.with_params({**params, **change})
