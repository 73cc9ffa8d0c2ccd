"""A clock for timeouts, under which a slow machine takes no time and a silent server takes no waiting."""

import contextlib
import selectors
import socket

from stormsail.clock import Clock
from stormsail.testing import FakeClock

_POLL = 0.002


class Stopwatch(FakeClock):
    """The event loop keeps this time too, and so does a blocking read inside `running`."""

    call_later = Clock.call_later

    def __init__(self, loop, monkeypatch):
        super().__init__()
        self._loop, self._monkeypatch = loop, monkeypatch
        self._started = self.monotonic()
        monkeypatch.setattr(loop, "time", self.monotonic)

    @property
    def elapsed(self):
        return round(self.monotonic() - self._started, 1)

    @contextlib.contextmanager
    def running(self, silent):
        """Once the event `silent` is set, a wait for something to read lasts its whole timeout, at once."""

        def wait(ready, timeout):
            while not (found := ready(_POLL)):
                if silent.is_set() and not ready(0):
                    assert timeout is not None, "nothing would ever end this wait"
                    self.advance(timeout)
                    break
            return found

        def timed(read):
            def read_in_time(connection, *args):
                timeout = connection.gettimeout()  # The servers' have none, and the loop's have zero.
                if timeout:
                    with selectors.DefaultSelector() as readable:
                        readable.register(connection, selectors.EVENT_READ)
                        if not wait(readable.select, timeout):
                            raise TimeoutError("timed out")
                return read(connection, *args)

            return read_in_time

        selector = self._loop._selector
        events = selector.select
        with self._monkeypatch.context() as patch:
            patch.setattr(
                selector, "select", lambda timeout: events(0) if timeout == 0 else wait(events, timeout)
            )
            for name in ("recv", "recv_into"):
                patch.setattr(socket.socket, name, timed(getattr(socket.socket, name)))
            yield
