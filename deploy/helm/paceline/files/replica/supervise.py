"""The Ray job's entrypoint: runs the server, and starts it again in the same pod, where its log stays readable.

SIGINT drains the server and ends the job. SIGUSR1 says that a worker pod is leaving: it drains the server, which starts
again once that pod has gone. Ray stops a job by signalling all of its processes. The server inherits both signals
blocked, so it goes on serving until the Service has had time to drop the pod, and only then gets its SIGTERM.
"""

import argparse
import collections
import os
import signal
import subprocess
import sys
import threading
import time

import state

_STOP, _WORKER_LEAVING = signal.SIGINT, signal.SIGUSR1
_POLL_S = 0.1
_MAX_DELAY_S = 300
_STEADY_S = 600  # after a run this long, the delay before a restart begins anew
_CAUSE_LINES, _CAUSE_BYTES = 10, 2000


class Server:
    """One run of the command. Its output is passed on, and the end of it is kept."""

    def __init__(self, command: list[str]) -> None:
        self.started_s = time.monotonic()
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self._last_lines: collections.deque[bytes] = collections.deque(maxlen=_CAUSE_LINES)
        self._relay = threading.Thread(target=self._pass_on_output, daemon=True)
        self._relay.start()

    def wait(self) -> int | None:
        """Returns a signal as soon as one comes, or None once the server has exited."""
        while self._process.poll() is None:
            if received := signal.sigtimedwait([_STOP, _WORKER_LEAVING], _POLL_S):
                return received.si_signo
        return None

    def drain(self, notice_s: float) -> None:
        state.DRAINING.touch()
        time.sleep(notice_s)
        self._process.terminate()
        self._process.wait()
        self._relay.join(1)
        state.DRAINING.unlink()

    def how_it_ended(self) -> str:
        status = self._process.returncode
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def last_output(self) -> str:
        self._relay.join(1)  # a child that outlives the server holds the pipe open
        return b"".join(self._last_lines.copy())[-_CAUSE_BYTES:].decode(errors="replace").rstrip()

    def _pass_on_output(self) -> None:
        for line in self._process.stdout:
            self._last_lines.append(line)
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()


def supervise(command: list[str], max_restarts: int, notice_s: float, worker_exit_s: float) -> None:
    """Returns only when told to stop."""
    num_failures, delay_s = 0, 1
    while num_failures <= max_restarts:
        server = Server(command)
        received = server.wait()
        if received == _STOP:
            log("Stopping: the server drains once the Service has dropped this pod")
            server.drain(notice_s)
            return
        if received == _WORKER_LEAVING:
            log("A worker pod is leaving: the server drains, and starts again when it has gone")
            restart_s = time.monotonic() + worker_exit_s
            server.drain(notice_s)
        else:
            num_failures += 1
            failure = f"Failure {num_failures}, at {time.strftime('%F %T %Z')}: the server {server.how_it_ended()}"
            state.FAILURE.write_text(f"{failure}. Its last output:\n{server.last_output()}", "utf-8")
            log(failure)
            delay_s = 1 if time.monotonic() - server.started_s > _STEADY_S else delay_s
            restart_s, delay_s = time.monotonic() + delay_s, min(2 * delay_s, _MAX_DELAY_S)
        if signal.sigtimedwait([_STOP], max(0, restart_s - time.monotonic())):
            return
    # Were the job to end, KubeRay would replace the pod, and the log with it.
    log(f"The server stays down, because backoffLimit is {max_restarts}")
    signal.sigwait([_STOP])


def log(message: str) -> None:
    print(time.strftime("%F %T"), "SUPERVISOR", message, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-restarts", type=int, required=True, help="after failures")
    parser.add_argument("--notice-s", type=float, required=True, help="for the Service to drop the pod")
    parser.add_argument("--worker-exit-s", type=float, required=True, help="from a worker pod's signal to its end")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    signal.pthread_sigmask(signal.SIG_BLOCK, [_STOP, _WORKER_LEAVING])
    state.DRAINING.unlink(missing_ok=True)  # left by a container that was killed
    state.PID.write_text(str(os.getpid()))
    try:
        supervise(**vars(arguments))
    finally:
        state.PID.unlink()
    sys.exit(1)  # KubeRay rebuilds the cluster of a job that failed, but not of one that succeeded


if __name__ == "__main__":
    main()
