import os
import subprocess
import sys

import pytest
from subjects import side

SCRIPT = """
import sys
from pathlib import Path

import pytest
import torch
from torchani.arch import simple_ani

from atomjit.models.ani import assembled, build
from atomjit.models.families import ANI
from atomjit.models.formats import family_of
from atomjit.support.errors import ModelError

path = Path(sys.argv[1])

# One member of the smaller architecture, and an ensemble whose layers have their former names.
torch.save(assembled("ani1x", 1).state_dict(), path)
built = build(path)
assert family_of(path) is ANI and (built.elements, built.cutoff) == (("H", "C", "N", "O"), 5.2)
model = assembled("ani2x", 2)
state = {name: value for name, value in model.state_dict().items() if "neural_networks" not in name}
state |= {name: value for name, value in model.legacy_state_dict().items() if "neural_networks" in name}
torch.save(state, path)
assert family_of(path) is ANI and len(build(path).module.members) == 2

model.aev_computer.radial.shifts += 0.1  # as another cutoff would move them
for other in model, simple_ani(["H", "C", "N", "O"], "wb97x-631gd", repulsion=True):
    torch.save(other.state_dict(), path)
    with pytest.raises(ModelError, match="is not the state dict of an ANI-1x"):
        build(path)
"""


@pytest.mark.slow
def test_the_published_architectures_are_read_and_others_refused(tmp_path):
    with side() as call:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(call("packages", "ani"))}
    command = [sys.executable, "-c", SCRIPT, str(tmp_path / "model.pt")]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
