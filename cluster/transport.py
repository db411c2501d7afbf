"""One ZeroMQ connection between the driver and a rank. The rank listens, and the driver connects and keeps watch.

Messages are numbered, and a connection that breaks is never mended, so nothing is lost unnoticed.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import recv_monitor_message

from paceline.errors import EngineError

_NUMBER_BYTES = 8


class Endpoint(NamedTuple):
    url: str
    public_key: bytes | None = None


@contextmanager
def private_folder() -> Iterator[Path]:
    """A folder for this user alone, with a path short enough for the Unix sockets that Ray and ZeroMQ put in it."""
    parent = tempfile.gettempdir()
    parent = parent if len(parent.encode()) <= 20 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="paceline-", dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


class Channel:
    def __init__(self) -> None:
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.PAIR)
        self.socket.hwm = 0  # the plans in flight bound the queues
        self.socket.linger = 0
        self._num_sent = 0
        self._num_received = 0

    def send(self, payload: bytes) -> None:
        """Never blocks. If the other end is gone, the driver learns so from its monitor."""
        with suppress(zmq.Again):
            self.socket.send(self._num_sent.to_bytes(_NUMBER_BYTES) + payload, zmq.DONTWAIT)
        self._num_sent += 1

    def receive(self, block: bool) -> Iterator[bytes]:
        """The messages that have come, after waiting for the first if `block`."""
        while block or int(self.socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
            message, block = self.socket.recv(), False
            if (number := int.from_bytes(message[:_NUMBER_BYTES])) != self._num_received:
                raise EngineError(f"message {number} came in place of message {self._num_received}")
            self._num_received += 1
            yield message[_NUMBER_BYTES:]

    def close(self) -> None:
        self._context.destroy(linger=0)


class RankChannel(Channel):
    _authenticator: ThreadAuthenticator | None = None

    def listen_locally(self, path: Path) -> Endpoint:
        self.socket.bind(f"ipc://{path}")
        return Endpoint(f"ipc://{path}")

    def listen(self, host: str, driver_key: bytes) -> Endpoint:
        """Encrypts with CURVE, and admits only the holder of the secret key behind `driver_key`."""
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(credentials_provider=_OneKey(driver_key))
        public_key, self.socket.curve_secretkey = zmq.curve_keypair()
        self.socket.curve_server = True
        self.socket.ipv6 = ":" in host
        self.socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        return Endpoint(self.socket.getsockopt_string(zmq.LAST_ENDPOINT), public_key)

    def close(self) -> None:
        if self._authenticator is not None:
            self._authenticator.stop()
        super().close()


class DriverChannel(Channel):
    """Once connected, `monitor` becomes readable when the connection is lost."""

    def __init__(self) -> None:
        super().__init__()
        self.public_key, self._secret_key = zmq.curve_keypair()
        failures = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | failures)

    def connect(self, endpoint: Endpoint, timeout_s: float, silence_s: float) -> None:
        """The connection counts as lost once the rank's process has been silent for about `silence_s`.

        ZeroMQ's own thread answers the heartbeats, so a rank that is merely busy is not silent.
        """
        socket = self.socket
        socket.reconnect_ivl = -1
        socket.heartbeat_ivl = max(1, min(500, int(silence_s * 100)))
        socket.heartbeat_timeout = max(1, int(silence_s * 1000))
        socket.ipv6 = "://[" in endpoint.url
        if endpoint.public_key is not None:
            socket.curve_serverkey = endpoint.public_key
            socket.curve_publickey, socket.curve_secretkey = self.public_key, self._secret_key
        socket.connect(endpoint.url)
        answered = self.monitor.poll(int(timeout_s * 1000))
        if not answered or recv_monitor_message(self.monitor)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise EngineError(f"the driver cannot connect to the worker at {endpoint.url}")


class _OneKey(NamedTuple):
    key: bytes

    def callback(self, _domain: str, key: bytes) -> bool:
        return key == self.key
