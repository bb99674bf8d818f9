import io
import shutil

import ase.io
import matplotlib.image
import numpy as np
import pytest
from ase.build import molecule
from playwright.sync_api import expect, sync_playwright
from serving import assert_same, silicon, unavailable

from atomjit.server.picture import draw

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium") or unavailable("chromium"), args=QUIET
        )


@pytest.fixture
def page(browser):
    """A tab that fails its test on a script error or a request to another host."""
    faults = []

    def stay_local(route):
        if route.request.url.startswith("http://127.0.0.1:"):
            route.continue_()
        else:
            faults.append(route.request.url)
            route.abort()

    with browser.new_page() as page:
        expect.set_options(timeout=60_000)
        page.route("**", stay_local)
        page.on("pageerror", lambda error: faults.append(error))
        yield page
    assert not faults


def written(atoms, file_format):
    stream = io.BytesIO() if file_format == "cif" else io.StringIO()
    ase.io.write(stream, atoms, format=file_format)
    return stream.getvalue().decode() if file_format == "cif" else stream.getvalue()


def drop(page, name, text):
    make = "([name, text]) => { const d = new DataTransfer(); d.items.add(new File([text], name)); return d; }"
    page.dispatch_event("#drop", "drop", {"dataTransfer": page.evaluate_handle(make, [name, text])})


def upload(server, name, text):
    return server.http.post("/page/predict", params={"name": name}, content=text)


def table(page, name):
    return [row.split("\t") for row in page.locator(f"#{name} tbody tr").all_inner_texts()]


def shown_energy(page):
    expect(page.locator("#result")).to_be_visible()
    return float(page.inner_text("#energy").split()[0])


def test_dropped_file_shows_energy_stress_forces_and_a_picture(server, sevennet, page):
    [expected] = sevennet.predict([silicon()])
    page.goto(server.url)
    drop(page, "POSCAR", written(silicon(), "vasp"))
    assert shown_energy(page) == pytest.approx(expected.energy, abs=2e-4)
    np.testing.assert_allclose(
        [list(map(float, row[2:5])) for row in table(page, "forces")], expected.forces, atol=3e-4
    )
    np.testing.assert_allclose(list(map(float, table(page, "stress")[1][1:])), expected.stress * 160.2177, atol=4e-3)
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 780)


def test_key_is_asked_for_and_the_model_can_be_changed(guarded, sevennet, nequix, page):
    water = molecule("H2O")
    page.goto(guarded.url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.set_input_files("#file", {"name": "w.xyz", "mimeType": "text/plain", "buffer": written(water, "xyz").encode()})
    page.get_by_label("API key").fill("open sesame")
    page.keyboard.press("Enter")
    assert shown_energy(page) == pytest.approx(sevennet.predict([water])[0].energy, abs=1e-4)
    expect(page.locator("#stress")).to_be_hidden()
    page.select_option("#model", "mine")
    assert shown_energy(page) == pytest.approx(nequix.predict([water])[0].energy, abs=1e-4)


def test_markup_in_a_name_or_a_file_stays_text(server, page):
    page.goto(server.url)
    drop(page, f"{MARKUP}.xyz", MARKUP)
    expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP}.xyz: line 1")
    assert page.get_by_role("alert").inner_text().count(MARKUP) == 2
    assert page.inner_text("#chosen") == f"{MARKUP}.xyz"
    assert page.locator("img").count() == 1


def test_api_docs_work_offline(server, page):
    page.goto(server.url + "/docs")
    expect(page.locator(".opblock-summary-path")).to_have_count(5)


@pytest.mark.parametrize(("name", "file_format"), [("Si.CIF", "cif"), ("copy.txt", "vasp")])
def test_format_comes_from_the_suffix_or_else_the_content(server, sevennet, name, file_format):
    reply = upload(server, name, written(silicon(), file_format)).json()
    assert_same(reply, sevennet.predict([silicon()])[0])


def test_name_chooses_no_path_and_notes_tell_what_was_ignored(server, tmp_path):
    ion = molecule("OH")
    ion.info["charge"] = -1
    reply = upload(server, f"../..{tmp_path}/ion.xyz", written([ion, ion], "extxyz")).json()
    assert not list(tmp_path.iterdir())
    assert len(reply["notes"]) == 2
    assert "charge" in reply["notes"][0]
    assert "first structure" in reply["notes"][1]


def test_other_formats_are_not_parsed(server):
    response = upload(server, "geometry.in", "atom 0.0 0.0 0.0 H\natom 0.0 0.0 0.7 H\n")
    assert (response.status_code, "CIF, POSCAR and XYZ" in response.text) == (422, True)


def test_upload_is_held_to_the_atom_limit(guarded):
    response = upload(guarded, "big.xyz", written(silicon((13, 1, 1)), "extxyz"))
    assert (response.status_code, "--max-atoms" in response.text) == (413, True)


def test_forces_are_drawn_and_rounding_noise_is_not():
    def black_pixels(force):
        image = matplotlib.image.imread(io.BytesIO(draw(silicon(), np.full((8, 3), force))))
        return np.sum(image[: len(image) * 3 // 4, :, :3].max(axis=2) < 0.05)

    assert black_pixels(1.0) > 500
    assert black_pixels(1e-6) < 20
