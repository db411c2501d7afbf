"""One candidate's measurement, and the choice among several."""

from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple, TypeVar

import torch

from paceline.device.tiles import Tile
from paceline.hardware.workloads import without_listings

T = TypeVar("T")

_MARGIN = 1.02  # a smaller gain over the present setting is noise


class Trial(NamedTuple):
    subject: str  # what is being chosen
    label: str
    settings: Any
    seconds: float  # the geometric mean over the subject's workloads; infinite if it failed
    problem: str = ""


Report = Callable[[Trial], None]


def attempt(subject: str, label: str, settings: Any, measure: Callable[[Any], Iterable[float]]) -> Trial:
    """`measure` gives the seconds of each workload under the settings."""
    try:
        with without_listings():
            return Trial(subject, label, settings, geometric_mean(list(measure(settings))))
    except Exception as error:  # a wrong result, too little shared memory, or any of the compiler's errors
        cause = str(error).strip().partition("\n")[0]
        return Trial(subject, label, settings, float("inf"), f"{type(error).__name__}: {cause}")


def on_fresh_memory(work: Callable[[], T]) -> T:
    """New tensors start as NaNs meanwhile. Otherwise a candidate could pass on what the one before it left there."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return work()
    finally:
        torch.use_deterministic_algorithms(False)


def winner(trials: Sequence[Trial], incumbent: Any) -> Trial:
    """If all failed, the first."""
    return min(trials, key=lambda trial: trial.seconds * (1 if trial.settings == incumbent else _MARGIN))


def tile_label(tile: Tile) -> str:
    waves = f", {tile.waves_per_eu} waves" if tile.waves_per_eu else ""
    return f"{tile.rows} x {tile.columns}, {tile.num_warps} warps, {tile.num_stages} stages{waves}"
