import subprocess
import sys
from pathlib import Path


def test_schemathesis_finds_nothing(guarded, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "--config-file", Path(__file__).with_name("schemathesis.toml")]
    command += ["run", f"{guarded.url}/openapi.json", "--checks=all", "--seed=1", "--max-examples=30"]
    command += ["--header", f"Authorization: {guarded.http.headers['Authorization']}"]
    before = guarded.metric("atomjit_requests_total", route="/predict")
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert guarded.metric("atomjit_requests_total", route="/predict") - before > 30
    assert guarded.metric("atomjit_errors_total", status="500") == 0
