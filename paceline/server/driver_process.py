"""The program that runs one group's driver, so that scheduling never waits for the front end's interpreter lock.

Its first line of input is its settings. It stops when its input ends, and at nothing else: that covers the death of
the front end, and leaves the drain alone when `ray job stop` signals every process of the job.
"""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, closing

import msgspec
import zmq

from paceline.cluster.driver import Driver
from paceline.cluster.group import DriverLost
from paceline.config import EngineConfig
from paceline.errors import EngineError
from paceline.imports import quick_imports
from paceline.logs import start_logging
from paceline.protocol import decoder, encode
from paceline.server.messages import Abort, Add, Failed, Report, Setup, Started
from paceline.server.shares import Shares

_STEP_WAIT_S = 0.002  # a new request waits this long at most to be seen
_IDLE_WAIT_MS = 100
_SIGNS_OF_LIFE = 10  # within each step_timeout_s, for which the front end waits
_CLOSE_TIMEOUT_S = 20
_REPEAT_STOP_S = 0.1
_STOP = signal.SIGUSR2


def main(address: str, log_level: str, log_prefix: str) -> None:
    start_logging(int(log_level), log_prefix)
    _outlast_signals()
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=EngineConfig)
    signal.signal(_STOP, lambda *_: sys.exit())
    sys.unraisablehook = _repeat_a_lost_stop
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    with zmq.Context() as context, context.socket(zmq.PAIR) as link:
        link.hwm, link.linger = 0, 1000
        link.connect(address)
        try:
            with ExitStack() as stack:
                try:
                    with quick_imports():
                        driver = stack.enter_context(closing(Driver(config, offline=False)))
                    _outlast_signals()  # Ray has put in handlers of its own
                    _drive(config, driver, link)
                finally:
                    signal.signal(_STOP, signal.SIG_IGN)  # the clean-up must not be interrupted
        except (ValueError, OSError, EngineError) as error:
            link.send(encode(Failed(str(error), final=not isinstance(error, DriverLost))))
            sys.exit(1)
        except Exception as error:
            link.send(encode(Failed(f"{type(error).__name__}: {error}", final=False)))
            raise


def _drive(config: EngineConfig, driver: Driver, link: zmq.Socket) -> None:
    if (table := decoder(Setup).decode(link.recv()).token_table) is not None:
        driver.prepare_grammars(table)
    decode, shares = decoder(Add | Abort).decode, Shares(config.num_slots, driver.add)
    link.send(encode(Started(driver.info)))
    reported, report_due = None, 0.0
    while True:
        outputs = driver.step(_STEP_WAIT_S)
        shares.remove([finish.id for output in outputs for finish in output.finishes])
        if outputs or not driver.busy:
            shares.refill()
        stats = driver.stats()
        stats["waiting"] += shares.num_held
        if outputs or (driver.ready, stats) != reported or time.monotonic() > report_due:
            link.send(encode(Report(outputs, driver.ready, stats)))
            reported, report_due = (
                (driver.ready, stats),
                time.monotonic() + min(1, config.step_timeout_s / _SIGNS_OF_LIFE),
            )
        wait_ms = 0 if driver.busy and driver.ready else _IDLE_WAIT_MS
        while link.poll(wait_ms):
            command, wait_ms = decode(link.recv()), 0
            if isinstance(command, Add):
                shares.add(command.requests())
            else:
                for request_id in command.request_ids:
                    driver.abort(request_id)
                shares.remove(command.request_ids)


def _outlast_signals() -> None:
    # Unlike SIG_IGN, a handler is not inherited by the programs that this one starts.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)


def _stop_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    _stop()
    time.sleep(_CLOSE_TIMEOUT_S)
    os._exit(1)


def _stop() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, _STOP)  # a signal also interrupts a long start-up


def _repeat_a_lost_stop(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python discards the exit if the signal meets a finalizer, of which start-up's collection runs thousands."""
    if unraisable.exc_type is SystemExit:
        threading.Timer(_REPEAT_STOP_S, _stop).start()
    else:
        sys.__unraisablehook__(unraisable)


if __name__ == "__main__":
    main(*sys.argv[1:])
