#!/bin/sh
# Tests the GPU kernels on this machine's card, then times a step with them and with XLA. Needs no attention.
# Usage: benchmarks/gpu.sh [MODEL], where MODEL is a name (nequix-mp-1 by default) or an export. PYTHON picks the Python.
set -eu

here=$(dirname "$0")
python=${PYTHON:-python3}
model=${1:-nequix-mp-1}
# Several processes share the card, so none may take most of its memory at the start.
export XLA_PYTHON_CLIENT_PREALLOCATE=false

"$python" -c '
import sys, jax
if jax.default_backend() != "gpu":
    sys.exit("JAX sees no GPU. On a machine with an NVIDIA card: pip install \"jax[cuda13]\"")
print(jax.devices()[0].device_kind, "with JAX", jax.__version__)'

ATOMJIT_TEST_MODEL=$model timeout 240 "$python" -m pytest -q -k card "$here"/../tests/kernels/test_gpu*.py

speed() {
    timeout "$1" "$python" "$here/speed.py" --models "$model" --device cuda --peer-atoms 0 --structures crystal \
        --kernel "$2" --output "$here/results/gpu-$2" --repeats $3
}
echo "Fused kernel"
speed 200 fused "1 2 5 10"
echo "XLA"
speed 140 xla "1 2 5"
