"""What `atomjit phonons` writes: phonopy's own files, and one figure."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from phonopy import Phonopy
from phonopy.phonon.band_structure import BandStructure

from atomjit.workflows.phonons.spectrum import Spectrum

RELAXED = "relaxed.extxyz"


def write_phonons(phonon: Phonopy, spectrum: Spectrum, folder: Path, title: str) -> None:
    phonon.save(folder / "phonopy_params.yaml", settings={"force_constants": True})
    phonon.write_yaml_band_structure(filename=folder / "band.yaml")
    phonon.write_total_dos(filename=folder / "total_dos.dat")
    phonon.write_yaml_thermal_properties(filename=folder / "thermal_properties.yaml")

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    bands, states = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    _draw_bands(bands, spectrum.bands)
    states.fill_betweenx(spectrum.states.frequency_points, spectrum.states.dos, color="C0", alpha=0.6)
    states.set(xlabel="States/THz", xlim=(0, None))
    figure.suptitle(title, parse_math=False)
    figure.savefig(folder / "phonons.png", dpi=130)


def _draw_bands(axes: Axes, bands: BandStructure) -> None:
    labels = iter(bands.labels or [])
    ticks, names = [0.0], [next(labels)]
    for distances, frequencies, connected in zip(
        bands.distances, bands.frequencies, bands.path_connections, strict=True
    ):
        axes.plot(distances, frequencies, color="C0", linewidth=1)
        name = next(labels)
        after_jump = None if connected else next(labels, None)
        ticks.append(distances[-1])
        names.append(f"{name}|{after_jump}" if after_jump else name)
    axes.set_xticks(ticks, names)
    axes.grid(axis="x")
    axes.axhline(0, color="black", linewidth=0.5)
    axes.set(xlim=(0, ticks[-1]), ylabel="Frequency (THz)")
