"""Deadlines on a connection, for the two waits that uvicorn leaves without one: a header, and a reply's reader."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from atomjit.server.limits import Limits


class _Deadline:
    """Drops a connection some time after it is first started, unless it is stopped before."""

    def __init__(self, transport: asyncio.Transport, seconds: int) -> None:
        self._transport, self._seconds = transport, seconds
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self._timer is None:  # abort, because close would wait for the reader
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._transport.abort)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def connection_type(limits: Limits) -> type[asyncio.Protocol]:
    # httptools is quicker than h11, but takes headers of any size and loses the body of an h2c upgrade.
    class Connection(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # so that any byte left unsent counts, not only a full buffer
            self._header = _Deadline(transport, limits.header_timeout)
            self._reply = _Deadline(transport, limits.reply_timeout)
            self._header.start()

        def handle_events(self) -> None:
            super().handle_events()
            if self.cycle is not None and not self.cycle.response_complete:
                self._header.stop()

        def data_received(self, data: bytes) -> None:
            # Any byte between requests ends uvicorn's idle timeout, be it of a header or of a body already refused.
            if self.cycle is not None and self.cycle.response_complete:
                self._header.start()
            super().data_received(data)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._reply.start()

        def resume_writing(self) -> None:
            super().resume_writing()
            self._reply.stop()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._header.stop()
            self._reply.stop()

    return Connection
