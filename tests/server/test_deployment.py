import contextlib
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml
from serving import assert_same, fields, free_port, serving, silicon, unavailable, wait_for

from atomjit import RemoteCalculator
from atomjit.server.limits import Limits

CHECKOUT = Path(__file__).parents[2]
SITE = (CHECKOUT / "deploy/nginx.conf").read_text()


def program(name):
    return (
        shutil.which(name) or shutil.which(name, path=f"{Path(sys.executable).parent}:/usr/sbin") or unavailable(name)
    )


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def nginx(folder, first_port, second_port):
    """The committed configuration, with only its addresses changed."""
    port = free_port()
    site = SITE.replace("listen 8080", f"listen 127.0.0.1:{port}")
    site = site.replace("replica1:8000", f"127.0.0.1:{first_port}").replace("replica2:8000", f"127.0.0.1:{second_port}")
    paths = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {paths} {site} }}"
    (folder / "nginx.conf").write_text(main)
    with subprocess.Popen([program("nginx"), "-e", folder / "log", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_for(lambda: is_listening(port), 20)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.kill()


def test_nginx_shares_requests_and_hides_a_busy_or_dead_replica(server, sevennet, tmp_path):
    [expected] = sevennet.predict([silicon()])

    def predict_many():
        with ThreadPoolExecutor(4) as pool:
            for response in pool.map(lambda _: proxy.post("/predict", json=fields(silicon())), range(20)):
                assert_same(response.json(), expected)

    with serving("--max-queue", 2) as second, nginx(tmp_path, server.port, second.port) as proxy:
        predict_many()
        assert 0 < second.metric("atomjit_requests_total", route="/predict", status="200") < 20

        with second.open(length=1), second.open(length=1):
            wait_for(lambda: second.metric("atomjit_queue_depth") == 2)
            refused = second.metric("atomjit_errors_total", status="503")
            predict_many()
            assert second.metric("atomjit_errors_total", status="503") > refused

        second.process.kill()
        predict_many()
        assert proxy.post("/predict", content=b"{}".ljust(Limits().max_body_bytes)).status_code == 422
        too_large = proxy.post("/predict", content=bytes(Limits().max_body_bytes + 1))
        assert (too_large.status_code, "client_max_body_size" in too_large.json()["error"]) == (413, True)


def test_nginx_passes_the_key_and_the_refusal_of_a_full_queue(guarded, sevennet, tmp_path):
    with nginx(tmp_path, guarded.port, guarded.port) as proxy, contextlib.ExitStack() as stack:
        assert proxy.get("/models").status_code == 401
        calculator = RemoteCalculator(str(proxy.base_url), api_key="open sesame")
        assert calculator.get_potential_energy(silicon()) == pytest.approx(sevennet.predict([silicon()])[0].energy)
        for _ in range(4):
            stack.enter_context(guarded.open(length=1))
        wait_for(lambda: guarded.metric("atomjit_queue_depth") == 4)
        for _ in range(3):
            busy = proxy.post("/predict", json={}, headers={"Authorization": "Bearer open sesame"})
            assert (busy.status_code, busy.headers["Retry-After"]) == (503, "1")


def test_nginx_explains_when_no_replica_runs(tmp_path):
    with nginx(tmp_path, free_port(), free_port()) as proxy:
        assert "No replica" in proxy.post("/predict", json={}).json()["error"]


def test_compose_file_agrees_with_nginx_and_the_server():
    services = yaml.safe_load((CHECKOUT / "deploy/compose.yaml").read_text())["services"]
    proxy = services.pop("nginx")
    assert f"listen {proxy['ports'][0].split(':')[-1]};" in SITE
    assert len(services) == 2
    for name, replica in services.items():
        assert f"server {name}:8000 " in SITE
        assert int(replica["stop_grace_period"].removesuffix("s")) > Limits().shutdown_timeout + 1


def test_dockerfile_passes_hadolint():
    finished = subprocess.run([program("hadolint"), CHECKOUT / "Dockerfile"], capture_output=True, text=True)
    assert (finished.returncode, finished.stdout) == (0, "")
