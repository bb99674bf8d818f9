"""The server's limits. Each field is also a flag of `atomjit serve`, with the same name, default and help."""

from dataclasses import dataclass, field
from typing import Any

MIB = 1024 * 1024


def _limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = _limit(16 * MIB, "bytes in one request")
    max_depth: int = _limit(16, "levels of JSON nesting")
    max_atoms: int = _limit(20_000, "atoms in one structure")
    max_edges: int = _limit(5_000_000, "neighbour pairs in one structure, as bounded from its geometry")
    max_batch: int = _limit(1_000, "structures in one request")
    max_queue: int = _limit(256, "requests accepted and not yet answered")
    max_queue_bytes: int = _limit(256 * MIB, "bytes in those requests together")
    header_timeout: int = _limit(20, "seconds a client may take to send its request's header")
    body_timeout: int = _limit(60, "seconds a client may take to send its request's body")
    reply_timeout: int = _limit(60, "seconds a client may take to read its reply")
    shutdown_timeout: int = _limit(25, "seconds to finish accepted requests after SIGTERM")
