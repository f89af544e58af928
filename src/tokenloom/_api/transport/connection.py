"""An HTTP connection that does not wait for ever on a client that has stopped reading."""

import asyncio

from tokenloom._api.transport.arrival import GuardedConnection


def connection_type(reader_timeout: float) -> type[asyncio.Protocol]:
    class Connection(GuardedConnection):
        """Dropping the connection cancels its handler, even one that is blocked in `send`."""

        _deadline: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._set_deadline()

        def resume_writing(self) -> None:
            self._cancel_deadline()
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_deadline()
            super().connection_lost(exc)

        def _set_deadline(self) -> None:
            unsent = self.transport.get_write_buffer_size()
            self._deadline = self.loop.call_later(reader_timeout, self._drop_unless_read, unsent)

        def _drop_unless_read(self, unsent: int) -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._set_deadline()
            else:
                self.transport.abort()

        def _cancel_deadline(self) -> None:
            if self._deadline is not None:
                self._deadline.cancel()

    return Connection
