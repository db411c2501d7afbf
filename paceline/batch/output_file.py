"""Writes the replies of a batch, format version 1.

The file is its own checkpoint: line n answers row n, and its id names the input, the model and n.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from paceline.batch.input_file import InputFile, Row
from paceline.config import EngineConfig
from paceline.openai_api.errors import ApiError

_ERROR_MARK = b',"response":null,'  # within a JSON string the quotes would be escaped


class OutputFile:
    """`num_rows` and `num_errors` count the lines written, by earlier runs too."""

    def __init__(self, file: BinaryIO, source: InputFile, config: EngineConfig) -> None:
        self._file = file
        model = hashlib.sha256(repr((config.model, config.revision)).encode()).hexdigest()
        self._input_id = f"batch_req_{source.digest[:16]}"
        self._job_id = f"{self._input_id}_{model[:8]}"
        self.num_rows = self.num_errors = 0
        self._resume(source)

    def reply_line(self, number: int, row: Row, body: dict[str, Any]) -> bytes:
        return self._line(number, row, {"status_code": 200, "request_id": body["id"], "body": body}, None)

    def error_line(self, number: int, row: Row, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_request"
        details = {"code": code, "message": f"line {row.line}: {error}", "param": error.param, "line": row.line}
        return self._line(number, row, None, details)

    def write(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()
        self._count(line)

    def _line(self, number: int, row: Row, response: Any, error: Any) -> bytes:
        fields = {"id": f"{self._job_id}_{number}", "custom_id": _custom_id(row), "response": response, "error": error}
        return msgspec.json.encode(fields) + b"\n"

    def _count(self, line: bytes) -> None:
        self.num_rows += 1
        self.num_errors += _ERROR_MARK in line

    def _resume(self, source: InputFile) -> None:
        """Cuts off a last line that was being written, once all else is known to be this job's own."""
        self._file.seek(0)
        size = 0
        for line in self._file:
            start = f'{{"id":"{self._job_id}_{self.num_rows + 1}",'.encode()
            if self.num_rows == source.num_rows or not start.startswith(line[: len(start)]):
                raise FileExistsError(f"{self._file.name} {self._mismatch(line, source)}; choose another --output")
            if line.endswith(b"\n"):
                size += len(line)
                self._count(line)
        if size < self._file.tell():
            self._file.truncate(size)

    def _mismatch(self, line: bytes, source: InputFile) -> str:
        if self.num_rows or self._job_id.encode() in line:
            return f"was changed at line {self.num_rows + 1}, so it cannot be resumed"
        if self._input_id.encode() in line:
            return "holds the output of another model"
        return f"exists and is not the output of {source.path} as that is now"


@contextmanager
def open_output(path: Path, source: InputFile, config: EngineConfig) -> Iterator[OutputFile]:
    if path.exists() and (not path.is_file() or path.samefile(source.path)):
        raise ValueError(f"the output {path} must be a regular file, and not the input")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another job is writing to {path}") from None
        yield OutputFile(file, source, config)
        os.fsync(file.fileno())


def _custom_id(row: Row) -> str | int | None:
    """Only what is fit to write, since a row may be bad in any way."""
    custom_id = row.value.get("custom_id") if isinstance(row.value, dict) else None
    if isinstance(custom_id, str):
        return custom_id.encode(errors="backslashreplace").decode()
    return custom_id if type(custom_id) is int else None
