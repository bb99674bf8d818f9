import contextlib
import json
import urllib.error
import urllib.request

import httpx
import pytest
from ase import Atoms
from serving import fields, silicon, wait_for

GOOD = fields(silicon())


def status_of(connection):
    return int(connection.recv(12)[9:])


@pytest.mark.parametrize(
    "route", ["POST /predict", "POST /predict/batch", "POST /page/predict", "GET /models", "GET /metrics"]
)
@pytest.mark.parametrize("header", [None, "Bearer open", "Bearer open sesame!", "Basic open sesame", b"Bearer \xe9"])
def test_route_needs_the_key(guarded, route, header):
    request = guarded.http.build_request(*route.split(), json=GOOD, headers={"Authorization": header or ""})
    if header is None:
        del request.headers["Authorization"]
    response = guarded.http.send(request)
    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "API key" in response.json()["error"]


@pytest.mark.parametrize("path", ["/health", "/", "/static/page.js", "/docs", "/openapi.json"])
def test_health_and_the_pages_are_open(guarded, path):
    response = httpx.get(guarded.url + path, trust_env=False)
    assert response.status_code == 200
    assert "mine" not in response.text.split('"')


def test_key_and_declared_size_are_checked_before_the_body_is_sent(guarded):
    with guarded.open(length=100, headers={"Authorization": "Bearer wrong", "Expect": "100-continue"}) as connection:
        assert status_of(connection) == 401
    with guarded.open(length=50_001) as connection:
        assert status_of(connection) == 413


@pytest.mark.parametrize("chunked", [False, True])
def test_body_is_taken_up_to_its_limit(guarded, chunked):
    def send(size):
        body = json.dumps(GOOD).encode().ljust(size)
        return guarded.http.post("/predict", content=iter([body[:20_000], body[20_000:]]) if chunked else body)

    assert send(50_000).status_code == 200
    assert (send(50_001).status_code, "--max-body-bytes" in send(50_001).text) == (413, True)


def test_refusal_reaches_a_client_that_sends_everything_before_it_reads(server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url + "/predict", bytes(20_000_000))
    with refusal.value as response:
        assert "--max-body-bytes" in json.load(response)["error"]


@pytest.mark.parametrize(
    ("body", "path", "status", "cause"),
    [
        (b"[" * 7 + b"]" * 7, "/predict", 422, "--max-depth"),
        (GOOD | {"model": '\\"[[[[[[[['}, "/predict", 404, "no model"),
        (fields(silicon((13, 1, 1))), "/predict", 413, "104 atoms and this server takes 100 (--max-atoms)"),
        (fields(Atoms("H", cell=[1.1] * 3, pbc=True).repeat(4)), "/predict", 413, "20,000"),
        ({"structures": [GOOD] * 6}, "/predict/batch", 413, "--max-batch"),
        ({"structures": [GOOD] * 5}, "/predict/batch", 200, "energy"),
    ],
)
def test_limit_is_named_when_it_is_passed(guarded, body, path, status, cause):
    response = guarded.post(body, path)
    assert response.status_code == status
    assert cause in response.text


@pytest.mark.parametrize(("bodies", "flag"), [([b""] * 4, "(--max-queue)"), ([bytes(29_900)] * 2, "--max-queue-bytes")])
def test_full_queue_says_503_and_recovers(guarded, bodies, flag):
    with contextlib.ExitStack() as stack:
        for body in bodies:
            stack.enter_context(guarded.open(body, length=40_000))
        wait_for(lambda: guarded.metric("atomjit_queue_depth") == len(bodies))
        response = guarded.post(GOOD)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert flag in response.json()["error"]
        assert guarded.http.get("/health").status_code == 200
    wait_for(lambda: guarded.metric("atomjit_queue_depth") == 0)
    assert guarded.post(GOOD).status_code == 200


def test_stalled_upload_loses_its_place(guarded):
    with guarded.open(b"{", length=100) as connection:
        assert status_of(connection) == 408
        assert guarded.metric("atomjit_queue_depth") == 0
