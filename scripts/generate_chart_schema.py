"""Writes the definition of `settings`, the last in the chart's values.schema.json, from the server's settings.

The chart turns each value into a flag's text, so the schema takes what the flag would: a number may be a string, as
`helm --set` makes of a fraction, a list repeats the flag, and null leaves it out.
"""

import json
from pathlib import Path
from typing import Any

import msgspec

from paceline.service.config import ServerConfig

Schema = dict[str, Any]

SCHEMA_FILE = Path(__file__).parents[1] / "deploy" / "helm" / "paceline" / "values.schema.json"
_START = '\n    "settings": {\n'
# What the text of a flag must look like for each JSON type. JSON's null asks for the default.
_SPELLINGS = {
    "integer": r"-?\d+|null",
    "number": r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?",
    "object": r"\{[\s\S]*\}|null",
    "array": r"\[[\s\S]*\]|null",
}
_NOT_FROM_THE_STRUCT: dict[str, Schema] = {
    "config": {"type": ["string", "null"]},  # a flag, but no setting
    "api_key": {},  # the template refuses it, and names the value to use
    "distributed_executor_backend": {"enum": ["ray", None]},  # the head has no GPU
}


_ONE_FLAG_LISTS = {"pipeline_layer_partition"}  # the template gives such a list as JSON


def flag_schemas(struct: type[msgspec.Struct]) -> dict[str, Schema]:
    """For each name under `settings`, the values that make one valid flag, or none."""
    (root,), structs = msgspec.json.schema_components([struct], ref_template="{name}")
    schemas = {}
    for name, field in structs[root["$ref"]]["properties"].items():
        options = [option for option in _options(_inlined(field, structs)) if option.get("type") != "null"]
        schemas[name] = _widened(options)
        if options == [{"type": "boolean"}]:
            schemas[f"no_{name}"] = {"enum": [True, None]}
    # The probes speak plain HTTP, so TLS ends at the Ingress.
    return {name: schema for name, schema in schemas.items() if not name.startswith("ssl_")} | _NOT_FROM_THE_STRUCT


def _inlined(schema: Any, structs: dict[str, Schema]) -> Any:
    """With each struct in place of the reference to it."""
    if isinstance(schema, list):
        return [_inlined(each, structs) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = structs[schema["$ref"]] if "$ref" in schema else schema
    return {key: _inlined(value, structs) for key, value in schema.items() if not _is_note(key, value)}


def _is_note(key: str, value: Any) -> bool:
    return key in ("title", "description", "default") and not isinstance(value, dict)  # or else it is a field's name


def _options(schema: Schema) -> list[Schema]:
    return [leaf for each in schema["anyOf"] for leaf in _options(each)] if "anyOf" in schema else [schema]


def _widened(options: list[Schema]) -> Schema:
    """One schema for all of a field's types. Helm reports its faults more plainly than those of an `anyOf`."""
    options = [option["items"] if option.get("items") == {"type": "string"} else option for option in options]
    kinds = [option["type"] for option in options if "type" in option]
    choices = [choice for option in options for choice in option.get("enum", ())]
    if kinds == ["boolean"]:
        return {"type": ["boolean", "null"]}
    if "string" in kinds:
        patterns = {key: value for option in options for key, value in option.items() if key == "pattern"}
        return {"type": ["string", "number", "object", "null"]} | patterns
    if not kinds:
        return {"enum": [*choices, *(str(choice) for choice in choices if not isinstance(choice, str)), None]}
    limits = {key: value for option in options for key, value in option.items() if key not in ("type", "enum")}
    spellings = [_SPELLINGS[kind] for kind in kinds] + [str(choice) for choice in choices]
    return limits | {"type": [*kinds, "string", "null"], "pattern": rf"^\s*({'|'.join(spellings)})\s*$"}


def generate(text: str) -> str:
    """The file's text, with the definition of `settings` made anew: a line for each setting."""
    schemas = flag_schemas(ServerConfig)
    known = {"patternProperties": {f"^({'|'.join(schemas)})$": True}}
    keywords = {
        "$comment": f"Written by scripts/{Path(__file__).name}",
        "type": "object",
        # An unknown name does no harm if it makes no flag, and null is how `helm --set` takes a name back.
        "if": {"additionalProperties": {"enum": [None, []]}} | known,
        "else": {"additionalProperties": False} | known,
    }
    lines = [f"      {json.dumps(key)}: {json.dumps(value)}," for key, value in keywords.items()]
    settings = []
    for name, schema in schemas.items():
        each = {"$ref": f"#/definitions/settings/properties/{name}/else"}
        repeatable = {"if": {"type": "array"}, "then": {"items": each}, "else": schema}
        settings.append(f'        "{name}": {json.dumps(schema if name in _ONE_FLAG_LISTS else repeatable)}')
    lines += ['      "properties": {', ",\n".join(settings), "      }", "    }", "  }", "}", ""]
    return text[: text.index(_START)] + _START + "\n".join(lines)


if __name__ == "__main__":
    SCHEMA_FILE.write_text(generate(SCHEMA_FILE.read_text()))
