"""Relaxation on Dask workers. They get the model and the structures over the wire, and touch none of the files."""

import logging
import pickle
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from ase import Atoms
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster, WorkerPlugin, get_worker
from distributed.client import FutureCancelledError

from atomjit.support.errors import WorkflowError
from atomjit.support.threads import configure_process
from atomjit.workflows.relaxation.outcome import Relaxation, failure
from atomjit.workflows.relaxation.settings import Settings

if TYPE_CHECKING:
    from atomjit.potential.potential import Potential

Key = TypeVar("Key")

_LARGEST_CHUNK = 128  # structures: several batches' worth, and a few seconds' work to lose with a worker
_CHUNKS_A_WORKER = 2  # one running and one waiting


class _Model(WorkerPlugin):
    """The scheduler gives a plugin to every worker, those that join late or are restarted too."""

    def __init__(self, potential: "Potential", threads: int | None) -> None:
        self.name = f"atomjit-{uuid.uuid4().hex}"
        self.pickled, self.threads = pickle.dumps(potential), threads
        self.potential: Potential | None = None

    def setup(self, worker: Any) -> None:
        configure_process(self.threads or worker.state.nthreads)
        # XLA spreads one batch over all of the worker's threads, so its tasks take turns.
        self.turn = threading.Lock()


def _relax_chunk(structures: list[Atoms], plugin: str, settings: Settings) -> list[Relaxation]:
    from atomjit.workflows.relaxation.relax import relax_all

    model: Any = get_worker().plugins[plugin]
    with model.turn:
        if model.potential is None:
            model.potential = pickle.loads(model.pickled)
        return relax_all(structures, model.potential, settings)


def share_cores(workers: int, threads: int | None) -> tuple[int, int]:
    """How many local workers to start, and the threads of each, so that together they fit."""
    cores = threads or CPU_COUNT
    workers = min(workers, cores)
    return workers, cores // workers


@contextmanager
def connect(workers: int | None, scheduler: str | None) -> Iterator[Client]:
    """To an existing cluster, or to a new one on loopback that ends with the block."""
    with ExitStack() as stack:
        target: Any = scheduler
        if scheduler is None:
            options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
            cluster = LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit=None, **options)
            target = stack.enter_context(cluster)
        try:
            client = stack.enter_context(Client(target, set_as_default=False))
        except (OSError, ValueError) as error:
            raise WorkflowError(f"No Dask scheduler answers at {scheduler} ({error}). Check the address.") from error
        yield client


def relax_on_cluster(
    structures: Iterable[tuple[Key, Atoms]],
    client: Client,
    potential: "Potential",
    settings: Settings,
    threads: int | None,
) -> Iterator[list[tuple[Key, Relaxation]]]:
    """As `relax_stream`. With `threads` None, each worker uses as many as Dask gave it."""
    model = _Model(potential, threads)
    try:
        client.register_plugin(model, name=model.name)
    except ImportError as error:
        raise WorkflowError(f"A worker cannot run atomjit ({error}). Install it there, in this version.") from error
    done: SimpleQueue[Future] = SimpleQueue()
    running: dict[Future, list[tuple[Key, Atoms]]] = {}

    def submit(chunk: list[tuple[Key, Atoms]]) -> None:
        future = client.submit(_relax_chunk, [atoms for _, atoms in chunk], model.name, settings, pure=False)
        running[future] = chunk
        future.add_done_callback(done.put)

    # Copied as they are drawn, since a generator may change and yield one object. A copy has no calculator.
    waiting = ((key, atoms.copy()) for key, atoms in structures)
    sent, exhausted = 0, False
    try:
        while running or not exhausted:
            places = _CHUNKS_A_WORKER * max(1, len(client.nthreads()))
            while not exhausted and len(running) < places:
                # Small at first, so that a short input still reaches every worker.
                if chunk := list(islice(waiting, min(1 + sent // places, _LARGEST_CHUNK))):
                    submit(chunk)
                sent, exhausted = sent + len(chunk), not chunk
            finished: list[tuple[Key, Relaxation]] = []
            for future in _next_done(done):
                chunk = running.pop(future)
                try:
                    finished += zip([key for key, _ in chunk], future.result(), strict=True)
                except KilledWorker:  # Dask has already tried it on several workers
                    if len(chunk) == 1:
                        reason = "every worker that took it died, perhaps for lack of memory."
                        finished.append((chunk[0][0], failure(chunk[0][1], reason)))
                    else:
                        submit(chunk[: len(chunk) // 2])
                        submit(chunk[len(chunk) // 2 :])
            yield finished
    except (FutureCancelledError, OSError, RuntimeError) as error:
        if client.status == "running" and not isinstance(error, FutureCancelledError | OSError):
            raise
        raise WorkflowError(f"The cluster was lost ({error}). Run the same command again to resume.") from error
    finally:
        if client.status == "running":
            client.cancel(list(running))
            client.unregister_worker_plugin(model.name)


def _next_done(done: "SimpleQueue[Future]") -> list[Future]:
    """One that is done or finishes within a second, or none."""
    try:
        return [done.get(timeout=1)]
    except Empty:
        return []
