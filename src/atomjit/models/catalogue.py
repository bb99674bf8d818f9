"""The published models that can be loaded by name."""

from dataclasses import dataclass

DEFAULT_MODEL = "sevennet-0"
NEQUIX_URL = "https://github.com/atomicarchitects/nequix/raw/9c852a9c4cce69ae5e75bc5a2cf670be21ff8c28/models/"


@dataclass(frozen=True)
class NamedModel:
    name: str
    sha256: str  # of the published checkpoint
    cutoff: float  # Å
    training_data: str
    licence: str
    citation: str
    url: str | None = None  # where the checkpoint is downloaded from, or
    in_sevenn: str | None = None  # where it lies inside the sevenn package
    elements: str = "H to Bi and Ac to Pu"


def _sevennet(name: str, file: str, sha256: str) -> NamedModel:
    citation = "Park, Kim, Hwang and Han, J. Chem. Theory Comput. 20, 4857 (2024)"
    return NamedModel(name, sha256, 5.0, "MPtrj", "MIT", citation, in_sevenn=f"pretrained_potentials/{file}")


def _nequix(name: str, training_data: str, sha256: str) -> NamedModel:
    citation = "Koker, Kotak and Smidt, arXiv:2508.16067"
    if name != "nequix-mp-1":
        citation += "; Koker, Gangan, Kotak, Marian and Smidt, arXiv:2601.07742"
    return NamedModel(name, sha256, 6.0, training_data, "CC-BY-4.0", citation, url=f"{NEQUIX_URL}{name}.nqx")


CATALOGUE = {
    model.name: model
    for model in (
        _sevennet(
            "sevennet-0",
            "SevenNet_0__11Jul2024/checkpoint_sevennet_0.pth",
            "7052cb42b7b3be42b40b97fa0d21077a48c54b5548948fc4dcf346629f813c36",
        ),
        _sevennet(
            "sevennet-l3i5",
            "SevenNet_l3i5/checkpoint_l3i5.pth",
            "a7ff190d41efe5b8317a03d20a468e4036a1a3e64e0b14fdbab64ac3f4bfc09d",
        ),
        _nequix("nequix-mp-1", "MPtrj", "1647af8e627e1afa11e2bfadeab0797326513a521afd7dd01606a96f56783eee"),
        _nequix(
            "nequix-mp-1-pft",
            "MPtrj, then MDR Phonon together with MPtrj",
            "a88aeaed71fd447572dc57af21d469207d7737b85a6dbb66f8c38156f175c5f1",
        ),
        _nequix(
            "nequix-mp-1-pft-nocotrain",
            "MPtrj, then MDR Phonon alone",
            "c191f7208e15f7caf8cc5c1202444652f301fed2f41d85f9a8080af3843ef308",
        ),
        _nequix("nequix-omat-1", "OMat24", "2d0802ae7f5915cb488c44d25649d98404a103697e6500abb40f515e003a46a6"),
        _nequix(
            "nequix-oam-1",
            "OMat24, sAlex and MPtrj",
            "6a43475eaeb32a7a049f36c1306d78aa1e7a17e8af37aeda7901c8fec0ca845c",
        ),
        _nequix(
            "nequix-oam-1-pft",
            "OMat24, sAlex, MPtrj and MDR Phonon",
            "4ce693d68886512aab50c84ea2400efd68163e11155f7c7babe98e695177e809",
        ),
    )
}
