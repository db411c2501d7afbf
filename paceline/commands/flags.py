"""Derives command-line flags from a struct of settings, so that each setting is declared once."""

import argparse
import json
from collections.abc import Collection
from typing import Any

from msgspec import Struct, inspect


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
        flag = "--" + field.name.replace("_", "-")
        group.add_argument(flag, default=argparse.SUPPRESS, help=text.replace("%", "%%"), **_reading(kind))


def given(arguments: argparse.Namespace, struct: type[Struct]) -> dict[str, Any]:
    """The struct's fields that the command line set."""
    return {name: value for name, value in vars(arguments).items() if name in struct.__struct_fields__}


def _reading(kind: inspect.Type) -> dict[str, Any]:
    options = [each for each in getattr(kind, "types", [kind]) if not isinstance(each, inspect.NoneType)]
    match options:
        case [inspect.BoolType()]:
            return {"action": argparse.BooleanOptionalAction}
        case [inspect.StrType()]:
            return {"metavar": "TEXT"}
        case [inspect.LiteralType(values=values)]:
            return {"choices": values, "type": type(values[0])}
        case [inspect.StrType(), inspect.ListType()] | [inspect.ListType(item_type=inspect.StrType())]:
            return {"action": "append", "metavar": "TEXT"}
        case [inspect.StructType() | inspect.DictType() | inspect.ListType(), *_]:
            return {"type": _json_or_text, "metavar": "JSON"}
        case [inspect.FloatType()]:
            return {"type": float, "metavar": "X"}
    return {"type": _json_or_text, "metavar": "N"}


def _json_or_text(text: str) -> Any:
    """Leaves what is not JSON for the struct's own validation to name."""
    try:
        return json.loads(text)
    except ValueError:
        return text
