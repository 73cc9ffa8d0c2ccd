"""What can stand between a worker and its PostgreSQL: a pooler, or a network that fails."""

import shutil
import signal
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from tests.servers import HOST, Server, ServerMissingError, _running


def through(url, port):
    return url.replace(f":{urlsplit(url).port}/", f":{port}/")


class PgBouncer(Server):
    """In transaction mode. It resets each session after use, so nothing can rely on one by luck."""

    stop_signal = signal.SIGKILL

    def __init__(self, folder, postgres):
        super().__init__(folder)
        self.program = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
        if self.program is None:
            raise ServerMissingError(
                "PgBouncer is missing: apt-get install pgbouncer, or brew install pgbouncer"
            )
        self.run_as = postgres.run_as
        folder.chmod(0o755)
        (folder / "users").write_text('"postgres" ""\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
            "server_reset_query_always = 1\n"
        )

    def command(self):
        return [self.program, "pgbouncer.ini"]


def run_pgbouncer(postgres):
    return _running(PgBouncer, postgres)


class Link:
    """Relays to a server on loopback. `fault` happens once, to the next request that holds `marker`.

    "lose reply": the server gets the request, and the client is cut off. "lose request": both are cut off.
    "delay": the client is cut off, and the request waits for `deliver()`. "swallow": both hear nothing more.
    "truncate": the same, once the server has had the request as far as the marker.
    """

    def __init__(self, url):
        self._listener = socket.create_server((HOST, 0))
        self._target = HOST, urlsplit(url).port
        self.url = through(url, self._listener.getsockname()[1])
        self._sockets = []
        self._marker = self._fault = self._delayed = None
        self.struck = threading.Event()
        self.requests = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def arm(self, fault, marker):
        self._fault, self._marker = fault, marker.encode()

    def deliver(self):
        """Returns the server's answer."""
        server, request = self._delayed
        server.sendall(request)
        assert self._answered.wait(10)
        return self._late_answer

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                self._sockets += client, server
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                deaf = threading.Event()
                for pump in (self._requests, self._replies):
                    threading.Thread(target=pump, args=(client, server, deaf), daemon=True).start()

    def _requests(self, client, server, deaf):
        with suppress(OSError):
            while request := client.recv(1 << 20):
                self.requests += 1
                if self._marker is not None and self._marker in request:
                    self._strike(client, server, deaf, request)
                    return
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)

    def _strike(self, client, server, deaf, request):
        marker, self._marker = self._marker, None
        self._answered, self._late_answer = threading.Event(), b""
        self._delayed = server, request
        deaf.set()
        if self._fault == "lose reply":
            self.deliver()
        elif self._fault == "truncate":
            server.sendall(request[: request.index(marker)])
        elif self._fault == "lose request":
            server.shutdown(socket.SHUT_RDWR)
        self.struck.set()
        if self._fault not in ("swallow", "truncate"):
            client.shutdown(socket.SHUT_RDWR)

    def _replies(self, client, server, deaf):
        with suppress(OSError):
            while reply := server.recv(1 << 20):
                if not deaf.is_set():
                    client.sendall(reply)
                    continue
                self._late_answer += reply
                if reply[-6:-1] == b"Z\0\0\0\5":  # Ready for the next query.
                    self._answered.set()
            if not deaf.is_set():
                client.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for end in (self._listener, *self._sockets):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
