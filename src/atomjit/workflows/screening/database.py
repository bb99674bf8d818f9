"""The database of a run. It survives being killed at any moment, and knows what it already holds."""

import hashlib
import os
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ase.db
from ase.db.core import now
from ase.db.row import AtomsRow
from filelock import FileLock, Timeout

from atomjit.files.reading.database import RESULTS_VERSION, VERSION_KEY, check_version, is_ase_database
from atomjit.support.errors import WorkflowError
from atomjit.workflows.relaxation.outcome import Relaxation
from atomjit.workflows.relaxation.settings import Settings
from atomjit.workflows.screening.records import Origin, describe, row_of

if TYPE_CHECKING:
    from atomjit.potential.potential import Potential

_COMMIT_SECONDS = 1.0  # a commit waits for the disk, for as long as some relaxations take
_READER_PATIENCE_MS = 3_600_000


class Results:
    def __init__(self, path: Path, database: Any) -> None:
        """`database` stays open throughout: ASE would connect for each query, and leave closing to the collector."""
        self.path, self._database = path, database
        database.connection.execute(f"PRAGMA busy_timeout = {_READER_PATIENCE_MS}")
        self.run: dict[str, Any] = self._database.metadata.get("atomjit", {})
        self._waiting: list[tuple[Origin, Relaxation]] = []
        self._committed_at = 0.0

    def source_of(self, file: Path) -> str:
        """The same from any working directory, and after the folder that holds both has moved."""
        return Path(os.path.relpath(file.resolve(), self.path.resolve().parent)).as_posix()

    def find(self, source: str, frame: int) -> AtomsRow | None:
        return next(self._database.select(unique_id=self._unique_id(source, frame)), None)

    def add(self, origin: Origin, outcome: Relaxation) -> None:
        self._waiting.append((origin, outcome))

    def commit_if_due(self) -> None:
        if time.monotonic() - self._committed_at >= _COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        """In one transaction. A row takes the place of an earlier one for the same input."""
        if not self._waiting:
            return
        database = self._database
        with database.connection:
            for origin, outcome in self._waiting:
                row: Any = row_of(outcome.atoms)
                row.unique_id = self._unique_id(origin.source, origin.frame)
                row.ctime, row.user = now(), os.environ.get("USER")
                earlier = self.find(origin.source, origin.frame)
                database.write(row, *describe(origin, outcome, self.run), id=None if earlier is None else earlier.id)
        self._waiting.clear()
        self._committed_at = time.monotonic()

    def _unique_id(self, source: str, frame: int) -> str:
        """The column is indexed and unique, so resuming keeps no list in memory and cannot store anything twice."""
        return hashlib.sha256(os.fsencode(f"{self.run['id']} {frame} {source}")).hexdigest()[:32]


@contextmanager
def open_results(path: Path, potential: "Potential", settings: Settings) -> Iterator[Results]:
    """Create the database, or resume it if it was made with the same model and settings."""
    model = {"name": potential.name, "fingerprint": potential.fingerprint, "dtype": str(potential.dtype)}
    run = {"model": model, "settings": asdict(settings)}
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # The system releases this lock when its process dies, however it dies.
        with FileLock(path.with_name(f".{path.name}.running"), blocking=False):
            if not path.exists() or path.stat().st_size == 0:
                _create(path, run)
            if not is_ase_database(path):
                raise WorkflowError(f"{path} exists and is not an ASE database. Choose another output.")
            # ASE's lock file outlives a killed process and then blocks for ever. SQLite's own locks do not.
            with ase.db.connect(path, type="db", use_lock_file=False) as database:
                results = Results(path, database)
                _check_same(path, results.run, run)
                try:
                    yield results
                finally:
                    results.commit()
    except Timeout:
        raise WorkflowError(f"Another run is writing to {path}. Wait for it, or choose another output.") from None
    except sqlite3.Error as error:
        raise WorkflowError(f"{path} cannot be used ({error}). Once that is put right, run this again.") from error


def _create(path: Path, run: dict[str, Any]) -> None:
    """Under another name, since a database killed while its tables are being made stays unusable."""
    draft = path.with_name(f".{path.name}.new")
    # SQLite would replay the journal of a killed and deleted database into the new one.
    for leftover in (draft, Path(f"{draft}-journal"), Path(f"{path}-journal")):
        leftover.unlink(missing_ok=True)
    with ase.db.connect(draft, type="db", use_lock_file=False) as database:
        database.metadata = {"atomjit": {VERSION_KEY: RESULTS_VERSION, "id": uuid.uuid4().hex, **run}}
    draft.replace(path)


def _check_same(path: Path, stored: dict[str, Any], run: dict[str, Any]) -> None:
    if VERSION_KEY not in stored:
        raise WorkflowError(f"{path} was not written by 'atomjit relax', so it is left alone. Choose another output.")
    check_version(stored[VERSION_KEY])
    before, after = (part["settings"] | {"dtype": part["model"]["dtype"]} for part in (stored, run))
    before = asdict(Settings()) | before  # a setting added since then had its default
    changes = [f"{name}={before[name]}, not {value}" for name, value in after.items() if before[name] != value]
    old, new = stored["model"], run["model"]
    if old["fingerprint"] != new["fingerprint"]:
        other = "other weights of that name" if old["name"] == new["name"] else new["name"]
        changes.insert(0, f"the model {old['name']}, not {other}")
    if changes:
        raise WorkflowError(
            f"{path} was made with {'; '.join(changes)}. Resume with the same ones, or choose another output."
        )
