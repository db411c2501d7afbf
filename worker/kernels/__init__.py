"""Every device operation of a step but attention. Each has a torch form, which defines it, and a Triton form."""

from functools import partial

from paceline.attention.launcher import Launcher
from paceline.worker.kernels import torch_experts, torch_layers, torch_sampler, torch_step


class Kernels:
    """The Triton forms if given a launcher, else the torch forms."""

    def __init__(self, launch: Launcher | None) -> None:
        self.normalize = torch_layers.normalize
        self.linear = torch_layers.linear
        self.rotate_and_store = torch_layers.rotate_and_store
        self.mix_experts = torch_experts.mix_experts
        self.draft = torch_step.draft
        self.prepare = torch_step.prepare
        self.sample = torch_sampler.sample
        self.advance = torch_step.advance
        if launch is not None:
            self._use_triton(launch)

    def _use_triton(self, launch: Launcher) -> None:
        from paceline.worker.kernels import (
            triton_advance,
            triton_draft,
            triton_experts,
            triton_linear,
            triton_pointwise,
            triton_prepare,
            triton_rotary,
            triton_sampler,
        )

        self.normalize = partial(triton_pointwise.normalize, launch)
        self.linear = partial(triton_linear.linear, launch)
        self.rotate_and_store = partial(triton_rotary.rotate_and_store, launch)
        self.mix_experts = partial(triton_experts.mix_experts, launch)
        self.draft = partial(triton_draft.draft, launch)
        self.prepare = partial(triton_prepare.prepare, launch)
        self.sample = partial(triton_sampler.sample, launch)
        self.advance = partial(triton_advance.advance, launch)
