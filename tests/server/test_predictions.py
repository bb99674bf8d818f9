import json

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from serving import assert_same, fields, silicon, too_close

from atomjit import JaxCalculator


def changed(atoms, **attributes):
    for name, value in attributes.items():
        setattr(atoms, name, value)
    return atoms


def sheared():
    atoms = silicon()
    atoms.set_cell(atoms.cell @ [[0.95, 0.04, 0.01], [0, 0.97, -0.03], [0, 0, 0.93]], scale_atoms=True)
    return atoms


AWKWARD = {
    "compressed and sheared": sheared(),
    "left-handed": changed(silicon(), cell=silicon().cell[[1, 0, 2]]),
    "slab with vacuum": fcc111("Cu", (2, 2, 2), vacuum=6),
    "slab without a third vector": fcc111("Cu", (2, 2, 2)),
    "wire": Atoms("Au2", [[0, 0, 0], [0.4, 0, 2.5]], cell=[0, 0, 5.1], pbc=[False, False, True]),
    "molecule": molecule("H2O"),
    "molecule in an open cell": molecule("H2O", cell=[2, 2, 2]),
    "far from the origin": changed(molecule("H2O"), positions=molecule("H2O").positions + 5000),
    "outside the box": changed(silicon(), positions=silicon().positions + 5.43 * np.arange(8)[:, None]),
    "one atom": Atoms("Fe"),
    "far apart": Atoms("HO", [[0, 0, 0], [50, 0, 0]]),
}
UNUSABLE = {
    "NaN position": changed(silicon(), positions=np.where(np.arange(8)[:, None] == 3, np.nan, silicon().positions)),
    "infinite cell": changed(silicon(), cell=[np.inf, 5, 5]),
    "flat cell": changed(silicon(), cell=[[5, 0, 0], [10, 0, 0], [0, 0, 5]]),
    "tiny cell": Atoms("Si", cell=[0.01] * 3, pbc=True),
    "periodic without a cell": Atoms("Si", pbc=True),
    "overlap": Atoms("Si2", [[1, 1, 1], [1, 1, 1]]),
    "untrained element": Atoms("SiPo", [[0, 0, 0], [2, 0, 0]]),
    "dummy atom": Atoms("SiX", [[0, 0, 0], [2, 0, 0]]),
}
GOOD = fields(bulk("Si"))
WITHOUT_NUMBERS = {name: value for name, value in GOOD.items() if name != "numbers"}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_structure_gets_the_local_answer_from_each_model(guarded, sevennet, nequix, name):
    for model, potential in {None: sevennet, "sevennet-0": sevennet, "mine": nequix}.items():
        reply = guarded.post(fields(AWKWARD[name], model=model)).json()
        assert_same(reply, potential.predict([AWKWARD[name]])[0])
        assert (reply["model"], reply["warnings"]) == (model or "sevennet-0", [])


@pytest.mark.parametrize("name", UNUSABLE)
def test_unusable_structure_gets_the_local_message(server, sevennet, name):
    with pytest.raises(ValueError) as local:
        JaxCalculator(sevennet).get_potential_energy(UNUSABLE[name])
    response = server.post(fields(UNUSABLE[name]))
    assert response.status_code in (413, 422)
    assert response.json() == {"error": str(local.value)}


def test_symbols_serve_as_numbers_and_a_cell_means_periodic(server, sevennet):
    atoms = silicon()
    body = {"symbols": ["Si"] * 8, "positions": atoms.positions.tolist(), "cell": atoms.cell.tolist()}
    assert_same(server.post(body).json(), sevennet.predict([atoms])[0])
    assert_same(server.post(body | {"pbc": False}).json(), sevennet.predict([changed(atoms, pbc=False)])[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_is_read(server, sevennet, encoding):
    body = json.dumps(GOOD, indent=1).replace("\n", "\r\n").encode(encoding)
    assert_same(server.post(body).json(), sevennet.predict([bulk("Si")])[0])


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"numbers": [14],', 400, "line 1 column 18"),
        (b'{"model": "\xff"}', 400, "utf-8"),
        (b'{"numbers": [14], "numbers": [6], "positions": [[0, 0, 0]]}', 400, "'numbers' is given more than once"),
        (b'{"numbers": [' + b"1" * 5000 + b"]}", 400, "digits"),
        (b'"' + b'\\"' * 500_000, 400, "Unterminated string"),
        (b"[" * 100_000, 422, "deeper than the 16 levels"),
        (b'{"numbers": [14], "positions": [[1e999, 0, 0]]}', 422, "atom 0"),
        ([GOOD], 422, "Expected a JSON object"),
        ({"numbers": [14]}, 422, "'positions' is missing"),
        (b"[" + b"[[]]," * 200_000 + b"[]]", 413, "too many for the 20000 atoms"),
        (GOOD | {"positions": [[[[]]]] * 1000}, 422, "lists and objects with little in them"),
        (GOOD | {"charges": [1, 0]}, 422, "Unknown field 'charges'"),
        (GOOD | {"charge": "1"}, 422, "charge is '1'"),
        (GOOD | {"\ud800": 1}, 422, "Unknown field"),
        (GOOD | {"numbers": [14, True]}, 422, "numbers[1] is true"),
        (GOOD | {"numbers": ["14", 14]}, 422, "numbers[0] is '14'"),
        (GOOD | {"numbers": [14, 14.5]}, 422, "numbers[1] is 14.5"),
        (GOOD | {"numbers": [14, -1]}, 422, "numbers[1] is -1"),
        (GOOD | {"numbers": [14, 2**70]}, 422, "numbers[1]"),
        (GOOD | {"numbers": [14]}, 422, "1 numbers but 2 positions"),
        (GOOD | {"numbers": [], "positions": []}, 422, "no atoms"),
        (GOOD | {"symbols": ["Si", "Si"]}, 422, "either numbers or symbols"),
        (WITHOUT_NUMBERS, 422, "either numbers or symbols"),
        (WITHOUT_NUMBERS | {"symbols": ["Si", "si"]}, 422, "symbols[1] is 'si'"),
        (GOOD | {"positions": [[0, 0, 0], [1, True, 1]]}, 422, "positions[1][1] is true"),
        (GOOD | {"positions": [[0, 0, 0], [1, None, 1]]}, 422, "positions[1][1] is null"),
        (GOOD | {"positions": [[0, 0, 0], [1, 1]]}, 422, "positions[1] is [1, 1]"),
        (GOOD | {"positions": [[0, 0, 0], [1, 1, 10**400]]}, 422, "positions[1][2]"),
        (GOOD | {"positions": [[0, 0, 0], [1, 1, 1e300]]}, 422, "atom 1"),
        (GOOD | {"cell": [5, 5, 5]}, 422, "cell[0] is 5"),
        (GOOD | {"pbc": [1, 1, 1]}, 422, "pbc is [1, 1, 1]"),
        (GOOD | {"model": 0}, 422, "model is 0"),
        (GOOD | {"model": "nequix-oam-1"}, 404, "It serves sevennet-0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_is_refused_with_its_cause(server, body, status, cause):
    response = server.post(body)
    assert response.status_code == status
    assert cause.lower() in response.json()["error"].lower()
    assert len(response.content) < 600


def test_model_is_never_a_path(server, sevennet, tmp_path):
    sevennet.save(tmp_path / "real.atomjit")
    assert server.post(GOOD | {"model": str(tmp_path / "real.atomjit")}).status_code == 404


def test_wrong_route_or_method_is_refused_in_the_same_format(server):
    assert "/predicts" in server.post(GOOD, "/predicts").json()["error"]
    response = server.http.get("/predict")
    assert (response.status_code, response.headers["Allow"]) == (405, "POST")
    assert "GET /predict" in response.json()["error"]


def test_bad_entries_of_a_batch_leave_their_neighbours_alone(server, sevennet):
    bad = [*map(fields, UNUSABLE.values()), None, GOOD | {"model": "absent"}, GOOD | {"numbers": [True, 1]}]
    entries = [entry for pair in zip(map(fields, AWKWARD.values()), bad, strict=True) for entry in pair]
    results = server.post({"structures": entries}, "/predict/batch").json()["results"]
    for reply, expected in zip(results[::2], sevennet.predict(list(AWKWARD.values())), strict=True):
        assert_same(reply, expected)
    assert results[1::2] == [server.post(entry).json() for entry in bad]
    assert all(list(reply) == ["error"] for reply in results[1::2])


def test_warning_is_in_the_reply_of_its_own_structure(server, sevennet):
    with pytest.warns(UserWarning, match="Li"):
        [warning] = sevennet.predict([too_close()])[0].warnings
    assert server.post(fields(too_close())).json()["warnings"] == [warning]
    results = server.post({"structures": [GOOD, fields(too_close())]}, "/predict/batch").json()["results"]
    assert [result["warnings"] for result in results] == [[], [warning]]


def test_batch_may_mix_models_or_be_empty(guarded, sevennet, nequix):
    results = guarded.post({"structures": [GOOD | {"model": "mine"}, GOOD]}, "/predict/batch").json()["results"]
    assert [result["model"] for result in results] == ["mine", "sevennet-0"]
    assert_same(results[0], nequix.predict([bulk("Si")])[0])
    assert_same(results[1], sevennet.predict([bulk("Si")])[0])
    assert guarded.post({"structures": []}, "/predict/batch").json() == {"results": []}
    assert guarded.post({"structures": GOOD}, "/predict/batch").status_code == 422


def test_models_are_listed_with_the_default_first(guarded, sevennet, nequix):
    listed = guarded.http.get("/models").json()["models"]
    assert [(model["name"], model["cutoff"], model["dtype"]) for model in listed] == [
        ("sevennet-0", sevennet.cutoff, "float32"),
        ("mine", nequix.cutoff, "float32"),
    ]
    assert listed[0]["elements"] == list(sevennet.elements)
