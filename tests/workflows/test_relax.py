from itertools import count, islice

import numpy as np
import pytest
import spglib
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.constraints import FixAtoms, FixBondLength
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE
from ase.units import GPa

from atomjit import JaxCalculator, relax
from atomjit.files.reading import read_structures
from atomjit.potential.potential import engine_of
from atomjit.workflows.relaxation.relax import relax_stream
from atomjit.workflows.relaxation.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:logm result", "ignore:Set OLD_ERROR_HANDLING")


def silicon(seed=0, a=5.2):
    atoms = bulk("Si", a=a)
    atoms.rattle(0.03, seed=seed)
    return atoms


def test_batched_fire_finds_the_minima_of_ases_fire(potential, shared):
    structures = list(islice(read_structures(shared / "data/wbm/sample.extxyz.gz"), 5))
    for outcome, given in zip(relax(structures, potential), structures, strict=True):
        atoms = given.copy()
        atoms.calc = JaxCalculator(potential)
        theirs = FIRE(FrechetCellFilter(atoms), logfile=None)
        assert theirs.run(fmax=0.05, steps=500) and outcome.converged
        assert outcome.steps == theirs.nsteps
        assert outcome.atoms.get_potential_energy() == pytest.approx(atoms.get_potential_energy(), abs=1e-4)
        assert outcome.atoms.info == given.info


def test_results_belong_to_the_geometry_and_the_input_is_untouched(sevennet):
    given = [silicon(a=6.3), molecule("H2O")]
    outcomes = relax(iter(given), sevennet, optimizer="lbfgs")
    assert given == [silicon(a=6.3), molecule("H2O")] and given[0].calc is None
    for outcome, fresh in zip(outcomes, sevennet.predict([each.atoms for each in outcomes]), strict=True):
        assert outcome.converged and outcome.error is None
        assert outcome.atoms.get_potential_energy() == pytest.approx(fresh.energy, abs=1e-4)
        assert outcome.atoms.get_forces() == pytest.approx(fresh.forces, abs=1e-4)
        assert outcome.atoms.calc.results.get("stress") == pytest.approx(fresh.stress, abs=1e-5)
    assert not outcomes[1].atoms.cell.any()


def test_target_pressure_is_reached_and_symmetry_kept(sevennet):
    given = bulk("ZnO", "wurtzite", a=3.3, c=5.2, u=0.39)
    given.rattle(5e-4)
    [outcome] = relax(given, sevennet, pressure=5, fmax=1e-3, optimizer="lbfgs", keep_symmetry=True)
    atoms = outcome.atoms
    assert atoms.get_stress() / GPa == pytest.approx([-5, -5, -5, 0, 0, 0], abs=0.03)
    assert spglib.get_symmetry_dataset((atoms.cell, atoms.get_scaled_positions(), atoms.numbers), 1e-8).number == 186


def test_fixed_cell_and_fixed_atom_do_not_move_at_all(sevennet):
    given = silicon()
    given.constraints = [FixAtoms([0])]
    [outcome] = relax([given], sevennet, fixed_cell=True)
    assert outcome.converged and outcome.steps > 0
    assert (outcome.atoms.cell == given.cell).all() and (outcome.atoms.positions[0] == given.positions[0]).all()


def test_charge_and_a_strained_slab_are_each_warned_of_once(sevennet):
    ion, slab = molecule("OH"), fcc111("Cu", (1, 1, 3), vacuum=6)
    ion.info["charge"], slab.constraints = -1, [FixAtoms([0])]
    with pytest.warns(UserWarning) as caught:
        outcomes = relax([silicon(), ion, slab, ion, ion], sevennet, steps=1)
    charge, strain, rest = (str(each.message) for each in caught if each.category is UserWarning)
    assert charge.startswith("Structure 1: sevennet-0 ignores charge") and caught[-1].filename == __file__
    assert strain.startswith("Structure 2: the cell is relaxed") and rest.endswith("Structure 3; Structure 4")
    assert [len(outcome.warnings) for outcome in outcomes] == [0, 1, 1, 1, 1]
    assert relax(slab, sevennet, steps=1, fixed_cell=True)[0].warnings == ()


@pytest.mark.parametrize("on_workers", [False, True])
def test_generator_that_changes_one_object_gives_each_states_result(sevennet, on_workers, monkeypatch):
    def scan():
        atoms = bulk("Si")
        for a in np.linspace(5.2, 5.6, 9):
            atoms.set_cell(bulk("Si", a=a).cell, scale_atoms=True)
            atoms.info["a"] = a
            yield atoms

    if on_workers:
        from distributed import Client

        from atomjit.workflows.screening import cluster

        monkeypatch.setattr(cluster, "configure_process", lambda threads: None)  # the worker is in this process
        options = {"n_workers": 1, "host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
        with Client(processes=False, set_as_default=False, **options) as client:
            stream = cluster.relax_on_cluster(enumerate(scan()), client, sevennet, Settings(steps=0), None)
            outcomes = [outcome for _, outcome in sorted(pair for finished in stream for pair in finished)]
    else:
        outcomes = relax(scan(), sevennet, steps=0)
    expected = [result.energy for result in sevennet.predict([atoms.copy() for atoms in scan()])]
    assert [outcome.atoms.get_potential_energy() for outcome in outcomes] == pytest.approx(expected, abs=1e-4)
    assert [outcome.atoms.info["a"] for outcome in outcomes] == np.linspace(5.2, 5.6, 9).tolist()


@pytest.mark.filterwarnings("ignore:Structure")
def test_close_atoms_are_warned_of_at_the_start_and_at_the_end(sevennet):
    close = Atoms("KCl", [[0, 0, 0], [1.3, 0, 0]])
    for steps, moments in ((0, ["At the start"]), (1, ["At the start", "At the end"])):
        quiet, warned = relax([molecule("H2"), Atoms("K2", [[0, 0, 0], [1.2, 0, 0]])], sevennet, steps=steps)
        assert quiet.warnings == () and [sentence.split(":")[0] for sentence in warned.warnings] == moments
    with pytest.warns(UserWarning, match=r"At the start: Atoms 0 \(K\) and 1 \(Cl\)"):
        [parted] = relax(close, sevennet)
    assert len(parted.warnings) == 1 and parted.atoms.get_distance(0, 1) > 2


def test_step_limit_is_not_an_error(sevennet):
    [none], [few] = (relax([silicon()], sevennet, steps=steps) for steps in (0, 3))
    assert (none.steps, few.steps, few.converged, few.error) == (0, 3, False, None)
    assert none.atoms == silicon()
    assert few.atoms.get_potential_energy() < none.atoms.get_potential_energy()


def test_each_failure_has_its_reason_and_spares_the_rest(sevennet):
    bonded, lost = molecule("H2O"), silicon()
    bonded.constraints = [FixBondLength(0, 1)]
    lost.positions[1, 0] = np.nan
    bad = {"FixBondLength": bonded, "Po": bulk("Po", "sc", a=3.3), "atom 1": lost, "overlap": Atoms("H2")}
    first, *failed, last = relax([silicon(), *bad.values(), silicon()], sevennet)
    for outcome, cause in zip(failed, bad, strict=True):
        assert cause in outcome.error and not outcome.converged and outcome.atoms.calc is None
    assert first.converged and first.steps == last.steps == relax([silicon()], sevennet)[0].steps


@pytest.mark.parametrize(("pressure", "cause"), [(1e6, "collapsed"), (-1e3, "without limit")])
def test_runaway_cell_is_a_failure(sevennet, pressure, cause):
    [outcome] = relax([bulk("Li")], sevennet, pressure=pressure)
    assert cause in outcome.error and outcome.steps > 0 and outcome.atoms == bulk("Li")


@pytest.mark.filterwarnings("ignore:Structure 0")
def test_fused_atoms_are_a_failure(sevennet):
    [outcome] = relax([Atoms("H2", [[0, 0, 0], [0.3, 0, 0]])], sevennet, steps=0)
    assert "collapsed to 0.30" in outcome.error


@pytest.mark.parametrize("options", [{"pressure": 1.0}, {"keep_symmetry": True}])
def test_crystal_options_are_refused_for_a_molecule(sevennet, options):
    assert "only" in relax([molecule("H2O")], sevennet, **options)[0].error


@pytest.mark.parametrize(
    "options",
    [{"fmax": 0}, {"fmax": np.nan}, {"steps": -1}, {"steps": 2.5}, {"optimizer": "bfgs"}, {"pressure": np.inf}],
    ids=str,
)
def test_bad_setting_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        relax([silicon()], **options)


def test_misuse_is_refused(sevennet):
    with pytest.raises(ValueError, match="fixed cell"):
        relax([silicon()], sevennet, fixed_cell=True, pressure=1)
    with pytest.raises(TypeError, match="f_max"):
        relax([silicon()], sevennet, f_max=0.1)
    with pytest.raises(TypeError, match="not str"):
        relax(["a.cif"], sevennet)
    assert relax([], sevennet) == []


def test_endless_input_is_read_only_as_places_come_free(sevennet):
    drawn, done = count(), 0
    endless = ((index, silicon(index, 5.45) * (2, 2, 2)) for index in drawn)
    places = engine_of(sevennet).batch_atoms // 16
    for finished in relax_stream(endless, sevennet, Settings(steps=2)):
        if (done := done + len(finished)) > places:
            break
    assert next(drawn) <= done + places + 1
