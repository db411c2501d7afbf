"""Reads a request's grammar in another process, which is this module as a program.

Some grammars take minutes to read, and only a process can be stopped midway. One that is left idle ends with its owner.
"""

import json
import os
import queue
import signal
import subprocess
import sys
from functools import lru_cache
from typing import Literal

from paceline.errors import EngineError
from paceline.grammar.library import limits, on_deep_stack, refusal

_Task = Literal["convert", "validate"]
_MAX_READ_S = 3.0  # of processor time, so that a busy machine refuses nothing more than an idle one
_NUM_PROCESSES = 4
# Last in, first out: a second process starts only while the first is busy.
_PROCESSES: queue.LifoQueue[subprocess.Popen[str] | None] = queue.LifoQueue()
for _ in range(_NUM_PROCESSES):
    _PROCESSES.put(None)


def checked(task: _Task, grammar: str) -> str:
    """The grammar in Lark, converted from either notation or found valid. Raises a ValueError if it is neither."""
    lark, problem = _answer(task, grammar)
    if problem:
        raise refusal(problem)
    return lark


@lru_cache(maxsize=128)
def _answer(task: _Task, grammar: str) -> tuple[str, str]:
    process = _PROCESSES.get()
    try:
        if process is None or process.poll() is not None:
            process = _start()
        assert process.stdin and process.stdout
        print(json.dumps([task, grammar, _MAX_READ_S]), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            return tuple(json.loads(line))
        process.communicate()
        if process.returncode != -signal.SIGPROF:
            raise EngineError(f"the process that reads grammars ended with status {process.returncode}")
        return "", f"it is too complex: reading it took over {_MAX_READ_S:g} s"
    except BaseException:  # after Ctrl-C, its answer would go to the next question
        if process is not None:
            process.kill()
            process.wait()
        raise
    finally:
        _PROCESSES.put(process)


def _start() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the owner alone
    )


def _serve() -> None:
    from llguidance import LLMatcher, grammar_from

    def read(task: _Task, grammar: str) -> tuple[str, str]:
        if task == "validate":
            return grammar, on_deep_stack(lambda: LLMatcher.validate_grammar(grammar, limits=limits()))
        try:
            return grammar_from("grammar", grammar), ""
        except ValueError as error:
            return "", str(error)

    for task, grammar, limit_s in map(json.loads, sys.stdin):
        signal.setitimer(signal.ITIMER_PROF, limit_s)  # its signal ends the process, even inside native code
        print(json.dumps(read(task, grammar)), flush=True)


if __name__ == "__main__":
    _serve()
