"""Web servers as child processes on loopback, which never outlive the program that started them."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Self

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[2]
START_TIMEOUT = 60


class Server:
    """Serves the ASGI app that `factory` ("module:function") makes, with `settings` in its environment.

    It keeps its port across `kill()` and `start()`, and is killed at the end of a `with` block.
    """

    def __init__(self, factory: str, log: Path, **settings: str) -> None:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            self.port: int = probe.getsockname()[1]
        self.url = f"http://{HOST}:{self.port}"
        self.factory = factory
        self.log = log
        self.settings = settings
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()

    async def start(self) -> None:
        """Returns once it accepts connections."""
        with self.log.open("ab") as log:
            self.process = process = subprocess.Popen(
                [sys.executable, "-m", __name__, self.factory, str(self.port)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=os.environ | self.settings,
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its children.
            )
        deadline = asyncio.get_running_loop().time() + START_TIMEOUT
        while not self._is_listening():
            if process.poll() is not None or asyncio.get_running_loop().time() > deadline:
                raise RuntimeError(f"{self.factory} did not start:\n{self.log.read_text()[-2000:]}")
            await asyncio.sleep(0.02)

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def kill(self) -> None:
        """SIGKILL: it gets no chance to tidy up."""
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.process = None


def run(main: Coroutine[Any, Any, int]) -> int:
    """Like asyncio.run, but SIGTERM too unwinds `main`, and either signal becomes an exit status."""

    async def until_terminated() -> int:
        task = asyncio.ensure_future(main)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        return asyncio.run(until_terminated())
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM


def _exit_with_parent() -> None:
    # The system closes this pipe however the parent ends, even by SIGKILL.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import uvicorn

    uvicorn.run(sys.argv[1], factory=True, host=HOST, port=int(sys.argv[2]), log_level="warning")
