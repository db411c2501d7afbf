"""Derives command-line flags from a struct of settings, so that each setting is declared once."""

import argparse
import json
from collections.abc import Collection
from typing import Any

from msgspec import Struct, inspect

from paceline.vllm_settings.table import OPTIONAL, ROWS, RULES, SHORT_FLAGS

_LISTS = {name for row in ROWS for name in row.lists.split()}
_SPARE = "spare_word"


def add_flags(parser: argparse.ArgumentParser, struct: type[Struct], title: str, skip: Collection[str] = ()) -> None:
    """Adds `--field-name` for each field. A flag that is not given stays out of the parsed arguments."""
    group = parser.add_argument_group(title)
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        if field.name in skip:
            continue
        kind, text = field.type, ""
        if isinstance(kind, inspect.Metadata):
            text, kind = (kind.extra_json_schema or {}).get("description", ""), kind.type
        if field.default not in (None, inspect.NODEFAULT):
            text = f"{text} (default: {field.default})".strip()
        reading = {"action": _Words, "nargs": "+", "metavar": "TEXT"} if field.name in _LISTS else _reading(kind)
        group.add_argument(*_flags(field.name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **reading)


def add_vllm_flags(parser: argparse.ArgumentParser, struct: type[Struct]) -> None:
    """Adds those that the struct lacks, so that each gets its row's answer and not "unrecognized arguments"."""
    for row in ROWS:
        readings: list[tuple[str, dict[str, Any]]] = [
            (row.settings, {"nargs": "?", "const": True}),
            (row.switches, {"action": argparse.BooleanOptionalAction}),
            (row.lists, {"action": _Words, "nargs": "+"}),
        ]
        for names, reading in readings:
            for name in names.split():
                if name not in struct.__struct_fields__:
                    parser.add_argument(*_flags(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **reading)


def given(arguments: argparse.Namespace, struct: type[Struct]) -> dict[str, Any]:
    """The struct's fields that the command line set."""
    return {name: value for name, value in vars(arguments).items() if name in struct.__struct_fields__}


def given_of_vllm(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        name: None if name in OPTIONAL and value in ("", "None") else value
        for name, value in vars(arguments).items()
        if name in RULES
    }


def take_spare_word(arguments: argparse.Namespace) -> str | None:
    """In `--served-model-name NAME MODEL`, the flag takes both words. This takes the last one back."""
    if not hasattr(arguments, _SPARE):
        return None
    words, index = getattr(arguments, _SPARE)
    return words.pop(index)


class _Words(argparse.Action):
    """A flag that takes several words, and may be repeated."""

    def __call__(self, _parser: Any, arguments: argparse.Namespace, new: Any, _flag: str | None = None) -> None:
        words = vars(arguments).setdefault(self.dest, [])
        words += new
        if len(new) > 1 and self.dest == "served_model_name":
            setattr(arguments, _SPARE, (words, len(words) - 1))


def _flags(name: str) -> list[str]:
    return ["--" + name.replace("_", "-"), *([SHORT_FLAGS[name]] if name in SHORT_FLAGS else [])]


def _reading(kind: inspect.Type) -> dict[str, Any]:
    options = [each for each in getattr(kind, "types", [kind]) if not isinstance(each, inspect.NoneType)]
    match options:
        case [inspect.BoolType()]:
            return {"action": argparse.BooleanOptionalAction}
        case [inspect.StrType()]:
            return {"metavar": "TEXT"}
        case [inspect.LiteralType(values=values)]:  # the struct checks the value, since vLLM has more names for some
            return {"type": type(values[0]), "metavar": f"{{{','.join(map(str, values))}}}"}
        case [inspect.StrType(), inspect.ListType()] | [inspect.ListType(item_type=inspect.StrType())]:
            return {"action": "append", "metavar": "TEXT"}
        case [inspect.StructType() | inspect.DictType() | inspect.ListType(), *_]:
            return {"type": json_or_text, "metavar": "JSON"}
        case [inspect.FloatType()]:
            return {"type": float, "metavar": "X"}
    return {"type": json_or_text, "metavar": "N"}


def json_or_text(text: str) -> Any:
    """Leaves what is not JSON for the struct's own validation to name."""
    try:
        return json.loads(text)
    except ValueError:
        return text
