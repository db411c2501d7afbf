"""What the front end and a driver process tell each other."""

from msgspec import Struct

from paceline.pretrained import TokenTable
from paceline.protocol import EngineInfo, Output, Request


class Setup(Struct, frozen=True):
    """The front end's first message. All later ones are `Commands`."""

    token_table: TokenTable | None


class Commands(Struct, frozen=True):
    add: list[Request] = []
    abort: list[int] = []


class Started(Struct, frozen=True, tag=True):
    info: EngineInfo


class Report(Struct, frozen=True, tag=True):
    """Sent whenever there is output, or the rest has changed."""

    outputs: list[Output]
    ready: bool
    stats: dict[str, int]


class Failed(Struct, frozen=True, tag=True):
    """The process's last message."""

    message: str
