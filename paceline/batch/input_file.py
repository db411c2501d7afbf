"""Reads the rows of a batch in constant memory, however the file was saved."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from msgspec import Struct

_CHUNK_CHARS = 1 << 16
_INDENTED_OBJECT = re.compile(r'\s*\{ *\n\s*"')
_ARRAY = re.compile(r"\s*\[(?!.*\] *\n\s*\{)")  # but not a bad first row with other rows below it
_SEPARATORS = re.compile(r"[\s,]*")
_LONGEST_WORD = 16  # a value that a chunk's end cuts short fails within this many characters of it, or as a string


def _number(text: str) -> float:
    """A table with gaps in a column of integers exports 20 as 20.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


_DECODER = json.JSONDecoder(parse_float=_number)


class Row(Struct, frozen=True):
    """A JSON value and the line on which it starts. If there is a `problem`, `value` is what could be read."""

    line: int
    value: Any
    problem: str | None = None


class InputFile:
    """Reads the file through once when made, so that a fault of the whole file shows before any work is done.

    `digest` depends on the rows alone, not on the encoding or the layout.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"the input {path} must be a regular file: it is read more than once")
        self.path = path
        self._version = _version(path.stat())
        self.num_rows = 0
        digest = hashlib.sha256()
        for row in self:
            self.num_rows += 1
            digest.update(json.dumps(row.value, sort_keys=True).encode() + b"\n")
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        with self.path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            try:
                head = text.read(_CHUNK_CHARS)
                text.seek(0)
                is_array = bool(_ARRAY.match(head))
                for row in _values(text, is_array) if is_array or _INDENTED_OBJECT.match(head) else _lines(text):
                    if _version(os.fstat(file.fileno())) != self._version:
                        raise ValueError("it changed while it was being read")
                    yield row
            except (ValueError, RecursionError) as error:
                raise ValueError(f"cannot read {self.path}: {error}") from None


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _lines(text: TextIO) -> Iterator[Row]:
    for number, raw in enumerate(text, 1):
        # Files that were joined with `cat` have byte-order marks in the middle, and lines cut from an array commas.
        if line := raw.lstrip("\ufeff").strip().removesuffix(","):
            try:
                yield _checked(number, _DECODER.decode(line))
            except json.JSONDecodeError as error:
                yield Row(number, line, f"the row is not valid JSON: {error.msg}: column {error.colno}")
            except (ValueError, RecursionError) as error:
                yield Row(number, line, f"the row is not valid JSON: {error}")


def _values(text: TextIO, is_array: bool) -> Iterator[Row]:
    """Values that may span lines. After a syntax error there is no telling where the next begins, so it is fatal."""
    buffer, line = text.read(_CHUNK_CHARS), 1
    counted = 0  # the position in the buffer that `line` describes
    position, is_open, at_end = buffer.index("[") + 1 if is_array else 0, is_array, False
    while True:
        position = _SEPARATORS.match(buffer, position).end()  # type: ignore[union-attr]
        line, counted = line + buffer.count("\n", counted, position), position
        if is_open and buffer.startswith("]", position):
            position, is_open = position + 1, False
            continue
        if at_end and position == len(buffer):
            if is_open:
                raise ValueError(f"line {line}: the file ends before its array does")
            return
        try:
            value, end = _DECODER.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            if at_end or (error.pos + _LONGEST_WORD < len(buffer) and not error.msg.startswith("Unterminated")):
                line += buffer.count("\n", position, error.pos)
                raise ValueError(f"line {line} is not valid JSON: {error.msg.removesuffix(' at')}") from None
        else:
            if at_end or end + _LONGEST_WORD < len(buffer):
                yield _checked(line, value)
                position = end
                continue
        more = text.read(max(_CHUNK_CHARS, len(buffer) - position))
        buffer, position, counted, at_end = buffer[position:] + more, 0, 0, not more


def _checked(line: int, value: Any) -> Row:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return Row(line, value, "the row is not valid Unicode: it has a lone surrogate, or the file is not in UTF-8")
    return Row(line, value)
