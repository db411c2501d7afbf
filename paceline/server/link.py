"""The front end's handle on one driver process."""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import msgspec
import zmq
import zmq.asyncio

from paceline.config import EngineConfig
from paceline.errors import EngineError
from paceline.protocol import EngineInfo, decoder, encode
from paceline.server.messages import Commands, Failed, Report, Setup, Started

_PROGRAM = "paceline.server.driver_process"
_SILENCE_MS = 200  # after this long without a message, see whether the process is still there
_CLOSE_TIMEOUT_S = 25
_MAX_REPORTS_AT_ONCE = 64  # so that even a flood of output leaves HTTP its turns


class Link:
    """`path` is for the socket, in a private folder. It is no longer needed once `start` has returned."""

    def __init__(self, config: EngineConfig, path: Path, environment: Mapping[str, str], log_prefix: str) -> None:
        self._decode = decoder(Started | Report | Failed).decode
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self._socket.hwm = self._socket.linger = 0  # the queue's limit bounds what can pile up here
        self._socket.bind(f"ipc://{path}")
        self._blocking: zmq.Socket[bytes] = zmq.Socket.shadow(self._socket.underlying)  # its calls never suspend
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _PROGRAM, f"ipc://{path}", log_prefix],
            stdin=subprocess.PIPE,
            env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the front end alone
            bufsize=0,
        )
        assert self._process.stdin is not None
        self._lifeline = self._process.stdin
        self._lifeline.write(msgspec.json.encode(config) + b"\n")

    async def start(self, setup: Setup) -> EngineInfo:
        self._socket.send(encode(setup))
        message = await self._receive()
        assert isinstance(message, Started)
        return message.info

    async def reports(self) -> AsyncIterator[Report]:
        """Ends only by raising EngineError. It seldom suspends while messages wait, so late chunks merge."""
        while True:
            for _ in range(_MAX_REPORTS_AT_ONCE):
                message = await self._receive()
                assert isinstance(message, Report)
                yield message
            await asyncio.sleep(0)

    def send(self, commands: Commands) -> None:
        self._socket.send(encode(commands))

    async def close(self) -> None:
        self._lifeline.close()
        try:
            await asyncio.to_thread(self._process.wait, _CLOSE_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._socket.close()

    async def _receive(self) -> Started | Report:
        status = None
        while not self._blocking.poll(0) and not await self._socket.poll(_SILENCE_MS):
            if status is not None:  # a whole wait has passed since it ended, so no last word is on its way
                cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise EngineError(f"the driver process {cause}")
            status = self._process.poll()
        message = self._decode(self._blocking.recv())
        if isinstance(message, Failed):
            raise EngineError(message.message)
        return message
