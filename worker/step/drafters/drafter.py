"""What a step asks of a source of drafts."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from paceline.attention.batch import Shape
from paceline.attention.core import Capacity
from paceline.config import EngineConfig
from paceline.device.launcher import Launcher
from paceline.protocol import Plan
from paceline.worker.step.scratch import Scratch
from paceline.worker.step.tables import Tables

Follow = Callable[[Shape], None]  # runs `Drafter.follow`, in a graph if there is one


class Workspace(NamedTuple):
    """The step's own."""

    config: EngineConfig
    launch: Launcher
    capacity: Capacity
    tables: Tables
    scratch: Scratch
    hidden: Tensor
    logits: Tensor  # free until the model's head has run


class Drafter:
    """This one never drafts. Graphs capture `propose` and `follow`, so those leave the host out."""

    has_cache = False  # which `follow` fills
    reads_hidden = False  # of every token, at the model's end

    def begin_plan(self, plan: Plan, follow: Follow) -> None:
        """The tables have it."""

    def propose(self, shape: Shape) -> None:
        """Writes each row's drafts after its tokens, and their number into `row_drafts`."""

    def end_step(self, plan: Plan, shape: Shape, follow: Follow) -> None:
        """The plan's first step has run."""
        if self.has_cache:
            follow(shape)

    def follow(self, shape: Shape) -> None:
        """Takes tokens that the model has read into its own cache."""
