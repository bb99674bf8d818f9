import http.client
import json
import select
from concurrent.futures import ThreadPoolExecutor

from serving import assert_same, fields, silicon, wait_for

from atomjit.server.queues import FairQueue


def busy_request(server, atoms, count):
    connection = server.open(json.dumps({"structures": [fields(atoms)] * count}).encode(), "/predict/batch")
    wait_for(lambda: server.metric("atomjit_queue_depth") == 1)
    return connection


def is_answered(connection):
    return bool(select.select([connection], [], [], 0)[0])


def test_clients_that_arrive_together_share_batches_and_get_their_own_answers(server, sevennet):
    structures = [silicon(seed=seed) for seed in range(96)]
    bodies = [fields(atoms) for atoms in structures]
    bodies[::8] = [body | {"positions": [[0, 0, 0]] * 8} for body in bodies[::8]]
    before = server.metric("atomjit_batch_size_count")
    connections = [server.open(json.dumps(body).encode()) for body in bodies]
    for index, (connection, expected) in enumerate(zip(connections, sevennet.predict(structures), strict=True)):
        with connection, http.client.HTTPResponse(connection) as response:
            response.begin()
            assert response.status == (200 if index % 8 else 422)
            if index % 8:
                assert_same(json.load(response), expected)
    assert server.metric("atomjit_batch_size_count") - before < len(bodies) / 2


def test_large_structure_gets_the_local_answer(server, sevennet):
    atoms = silicon((4, 3, 3))
    assert_same(server.post(fields(atoms)).json(), sevennet.predict([atoms])[0])


def test_large_structures_do_not_hold_up_small_ones_or_refusals(server):
    large = silicon((4, 3, 3))
    with busy_request(server, large, 200) as connection:
        with ThreadPoolExecutor(2) as pool:
            assert {response.status_code for response in pool.map(server.post, [fields(silicon())] * 10)} == {200}
        assert server.post(fields(large) | {"numbers": [84] * len(large)}).status_code == 422
        assert not is_answered(connection)
    wait_for(lambda: server.metric("atomjit_queue_depth") == 0)


def test_long_batch_takes_turns_and_is_dropped_when_its_client_leaves(server):
    evaluated, dropped = server.metric("atomjit_batch_size_sum"), server.metric("atomjit_dropped_structures_total")
    with busy_request(server, silicon(2), 1000) as connection:
        wait_for(lambda: server.metric("atomjit_batch_size_sum") > evaluated)
        assert server.post(fields(silicon())).status_code == 200
        assert not is_answered(connection)
    wait_for(lambda: server.metric("atomjit_queue_depth") == 0)
    assert server.metric("atomjit_dropped_structures_total") - dropped > 500
    assert server.metric("atomjit_batch_size_sum") - evaluated < 500


def test_metrics_count_requests_errors_latency_and_compilations(server):
    def counts():
        return [
            server.metric("atomjit_requests_total", route="/predict", status="200"),
            server.metric("atomjit_errors_total", status="422"),
            server.metric("atomjit_request_seconds_count", route="/predict"),
            server.metric("atomjit_requests_total", route="other", status="404"),
            server.metric("atomjit_compilations_total", model="sevennet-0"),
        ]

    before = counts()
    server.post(fields(silicon()))
    server.post({})
    server.post({"structures": [{}, {}]}, "/predict/batch")
    server.http.get("/anything")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 3, 2, 1, 0]
    assert before[-1] > 0


def test_queue_serves_owners_in_turn_and_keeps_kinds_apart():
    queue = FairQueue()
    for owner, kind, item in ["ax1", "ax2", "ax3", "by4", "cx5", "dx6"]:
        queue.put(owner, kind, item)
    assert queue.discard("d") == 1
    assert queue.take() == "1"
    assert queue.take_ready("x", lambda item: item != "5") is None
    assert [queue.take_ready("x", bool), queue.take_ready("x", bool), queue.take(), queue.take()] == list("5243")
    assert queue.take_ready("x", bool) is None
