"""Rewrites the spellings of a flag that vLLM takes and argparse does not, such as those with underscores or dots."""

import json
import re
from typing import Any

from paceline.commands.flags import json_or_text
from paceline.vllm_settings.values import token_count

_FLAG = re.compile(
    r"(?P<flag>--\w[\w-]*|-[a-z]+(?=\.))(?:(?P<keys>(?:\.[\w-]+)+)(?P<plus>\+)?)?(?:=(?P<value>.*))?", re.DOTALL
)
_JSON_LISTS = ("--allowed-origins", "--allowed-methods", "--allowed-headers")


def respelt(words: list[str]) -> list[str]:
    """`--a_b` becomes `--a-b`, and `--a.x 1 --a.y.z=2` becomes `--a={"x": 1, "y": {"z": 2}}`.

    `--a.x+ p,q` adds to the list at `x`.
    """
    end = words.index("--") if "--" in words else len(words)
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(words[:end])
    for word in remaining:
        if (found := _FLAG.fullmatch(word)) is None:
            if word.startswith("[") and plain and plain[-1] in _JSON_LISTS:  # or the flag would take a MODEL after it
                word = f"{plain.pop()}={word}"
            plain.append(word)
            continue
        flag, value = found["flag"].replace("_", "-"), found["value"]
        if not found["keys"]:
            plain.append(flag if value is None else f"{flag}={value}")
        elif value is None and (value := next(remaining, None)) is None:
            raise ValueError(f"{word} needs a value")
        else:
            entry = value.split(",") if found["plus"] else token_count(json_or_text(value))
            _put(objects.setdefault(flag, {}), found["keys"].split(".")[1:], entry)
    return [*plain, *(f"{flag}={json.dumps(fields)}" for flag, fields in objects.items()), *words[end:]]


def _put(fields: dict[str, Any], keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        if not isinstance(fields.get(key), dict):
            fields[key] = {}
        fields = fields[key]
    earlier = fields.get(keys[-1])
    fields[keys[-1]] = earlier + value if isinstance(earlier, list) and isinstance(value, list) else value
