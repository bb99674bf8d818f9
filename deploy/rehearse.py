"""Run the Dockerfile's steps without Docker, then check the server that they produce.

Each stage starts in an empty folder that stands for `/`, with an empty environment and no compiler on its PATH.
It tests the Dockerfile's commands, paths and user. It does not test the base image or Docker itself.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

CHECKOUT = Path(__file__).resolve().parents[1]
IMAGE_PATH = re.compile(r"(?<![\w./])/(?=(?:opt|src|home)\b)")
HOST_SETTINGS = re.compile(r"PIP_.*|SSL_CERT_.*|.*_PROXY|ATOMJIT_MODELS", re.IGNORECASE)
SILICON = {
    "symbols": ["Si", "Si"],
    "positions": [[0, 0, 0], [1.3575, 1.3575, 1.3575]],
    "cell": [[0, 2.715, 2.715], [2.715, 0, 2.715], [2.715, 2.715, 0]],
}


@dataclass
class Stage:
    name: str
    folder: Path
    environment: dict[str, str]
    arguments: dict[str, str] = field(default_factory=dict)
    user: int = 0
    entrypoint: list[str] = field(default_factory=list)
    health_check: list[str] = field(default_factory=list)


def instructions(dockerfile: str) -> Iterator[tuple[str, str]]:
    for line in dockerfile.replace("\\\n", " ").splitlines():
        if line.strip() and not line.startswith("#"):
            keyword, _, rest = line.partition(" ")
            yield keyword, rest.strip()


def build(scratch: Path, python: str, build_arguments: dict[str, str]) -> Stage:
    tools, root = scratch / "bin", scratch / "root"
    tools.mkdir()
    for name, program in {"python": python, "sh": "sh", "mkdir": "mkdir"}.items():
        (tools / name).symlink_to(shutil.which(program) or sys.exit(f"Cannot find {program}."))
    from_host = {name: value for name, value in os.environ.items() if HOST_SETTINGS.fullmatch(name)}
    stage = None
    for keyword, written in instructions((CHECKOUT / "Dockerfile").read_text()):
        print(keyword, written, flush=True)
        rest = IMAGE_PATH.sub(f"{root}/", written)
        if keyword == "FROM":
            # Every stage is built at the same path, because a virtual environment records its own.
            if stage:
                root.rename(scratch / stage.name)
            (root / "root").mkdir(parents=True)
            stage = Stage(rest.partition(" AS ")[2], root, {"PATH": str(tools), "HOME": str(root / "root")})
        elif keyword == "ARG":
            name, _, default = shlex.split(rest)[0].partition("=")
            stage.arguments[name] = build_arguments.get(name, default)
        elif keyword == "ENV":
            expanded = Template(rest).substitute(stage.arguments | stage.environment)
            stage.environment.update(pair.split("=", 1) for pair in shlex.split(expanded))
        elif keyword == "WORKDIR":
            stage.folder = Path(rest)
            stage.folder.mkdir(parents=True, exist_ok=True)
        elif keyword == "COPY":
            copy(shlex.split(rest), stage.folder, root)
        elif keyword == "RUN":
            environment = from_host | stage.arguments | stage.environment
            subprocess.run(["sh", "-c", rest], cwd=stage.folder, env=environment, check=True)
        elif keyword == "USER":
            stage.user = int(rest.partition(":")[0])
        elif keyword == "HEALTHCHECK":
            stage.health_check = json.loads(rest.partition("CMD")[2])
        elif keyword == "ENTRYPOINT":
            stage.entrypoint = json.loads(rest)
        elif keyword != "EXPOSE":
            sys.exit(f"This script cannot run {keyword}.")
    return stage


def copy(words: list[str], folder: Path, root: Path) -> None:
    options = dict(word.split("=") for word in words if word.startswith("--"))
    *sources, destination = (word for word in words if not word.startswith("--"))
    target = folder / destination
    for name in sources:
        source = (
            root.parent / options["--from"] / Path(name).relative_to(root) if "--from" in options else CHECKOUT / name
        )
        if source.is_dir():
            skipped = None if "--from" in options else shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, target, symlinks=True, ignore=skipped)
        else:
            shutil.copy(source, target)
    if "--chown" in options and os.geteuid() == 0:
        subprocess.run(["chown", "-R", options["--chown"], target], check=True)


def check(image: Stage) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    inside = {"cwd": image.folder, "env": image.environment | {"PORT": str(port)}}
    if os.geteuid() == 0:
        inside |= {"user": image.user, "group": image.user, "extra_groups": []}
    else:
        print("Not run as root, so the server keeps this user instead of the image's.")
    require(image.user != 0, "the image's user is not root")
    no_torch = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is not None)"
    require(subprocess.run(["python", "-c", no_torch], **inside).returncode == 0, "the image has no torch")

    def healthy() -> bool:
        return subprocess.run(image.health_check, stderr=subprocess.DEVNULL, **inside).returncode == 0

    require(not healthy(), "the health check fails without a server")
    with subprocess.Popen([*image.entrypoint, "--host", "127.0.0.1"], **inside) as server:
        try:
            deadline = time.monotonic() + 900
            while server.poll() is None and time.monotonic() < deadline and not healthy():
                time.sleep(2)
            require(healthy(), "the health check passes once the model is ready")
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/predict", json.dumps(SILICON).encode()) as reply:
                energy = json.load(reply)["energy"] / 2
            require(abs(energy + 5.42) < 0.05, f"diamond Si has {energy:.4f} eV/atom, and PBE gives -5.42")
            server.terminate()
            require(server.wait(30) == 0, "SIGTERM stops it with status 0")
        finally:
            server.kill()


def require(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--python", default="/usr/bin/python3", help="3.11 or later, and readable by every user")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="atomjit-image-") as scratch:
        os.chmod(scratch, 0o755)
        check(build(Path(scratch), arguments.python, dict(pair.split("=", 1) for pair in arguments.build_arg)))


if __name__ == "__main__":
    main()
