"""The device's side of a step: the model, the tables and the cache, and the two halves that graphs capture."""

import numpy as np
import torch

from paceline.attention.batch import Batch, Prefill, Shape
from paceline.checkpoint.drafts import Draft
from paceline.protocol import Plan
from paceline.worker.cache import CacheLayout, needs_by_stage
from paceline.worker.collectives import Collectives
from paceline.worker.draft_model import cache_needs, load_draft
from paceline.worker.inventory import Inventory
from paceline.worker.layers.head import Head
from paceline.worker.layers.part import Mixer
from paceline.worker.model import Model
from paceline.worker.rank import Rank
from paceline.worker.step.advance import advance
from paceline.worker.step.dealing import Deal
from paceline.worker.step.drafters.choice import choose_drafter
from paceline.worker.step.drafters.drafter import Workspace
from paceline.worker.step.prepare import prepare
from paceline.worker.step.sampler import sample
from paceline.worker.step.scratch import Samples, Scratch
from paceline.worker.step.tables import Tables, upload


class Stepper:
    """Nothing here waits for the device. It has no cache until `allocate_cache` is called."""

    def __init__(self, rank: Rank, layers: range | None = None, draft: Draft | None = None) -> None:
        config, (self.max_tokens, max_samples, device) = rank.config, rank.capacity
        self.model = Model(rank, layers)
        self.draft_model = load_draft(draft, rank, self.model) if draft else None
        torch.cuda.empty_cache()  # a buffer that took part of a block left from loading would hold it all in a sleep
        drafting = self.draft_model.mixers if self.draft_model else []
        self._mixers = self.model.mixers + drafting
        self.cores = list(dict.fromkeys(mixer.core for mixer in self._mixers))
        finds_prefixes = config.enable_prefix_caching and config.num_slots > 1
        self.shares_prefixes = finds_prefixes and any(core.shares_prefixes for core in self.cores)
        needs = needs_by_stage(cache_needs(self.model.mixers, drafting), rank.collectives)
        self.layout = CacheLayout(needs, config.block_size, rank.collectives.stage)
        self.tables = Tables(config, rank.max_model_len, rank.spec.vocab_size, self.layout.groups, device)
        self.scratch = Scratch(self.tables, rank.capacity)
        self.hidden = torch.zeros(self.max_tokens, rank.spec.hidden_size, dtype=rank.dtype, device=device)
        num_logits = self.model.head.num_logits if self.model.head else 0
        self.logits = torch.zeros(max_samples, num_logits, dtype=rank.dtype, device=device)
        space = Workspace(config, rank.launch, rank.capacity, self.tables, self.scratch, self.hidden, self.logits)
        self.drafter = choose_drafter(space, self.model, self.draft_model)
        self._unlike_sublayers = _unlike_sublayers(self.model, rank.collectives)
        self._config = config
        self._launch = rank.launch
        self._collectives = rank.collectives

    @property
    def head(self) -> Head:
        assert self.model.head is not None, "only the last stage has it"
        return self.model.head

    def can_capture(self, has_prefills: bool) -> bool:
        return all(core.can_capture(has_prefills) for core in self.cores)

    def allocate_cache(self, num_blocks: int, max_model_len: int) -> None:
        self.planes = self.layout.allocate(num_blocks, self.hidden.device)
        memories = self.layout.divide(self.planes, self.tables.block_tables)
        for mixer, memory in zip(self._mixers, memories, strict=True):
            mixer.attach(memory, max_model_len)

    def apply(self, plan: Plan) -> None:
        self.tables.apply(plan)
        if self.model.adapters:
            self.model.adapters.apply(plan)
        for copy in (copy for updates in plan.block_updates for copy in updates.copies):
            sources, targets = upload(np.stack([copy.sources, copy.targets], dtype=np.int64), self.hidden.device)
            for plane in self.planes:
                words = plane.view(torch.int64)  # which torch moves several times faster than bytes
                words.index_copy_(0, targets, words.index_select(0, sources))

    def forward(self, shape: Shape, num_samples: int | None = None, abridged: bool = False) -> None:
        """Derives the batch from the tables and runs the model, to its end only for the samples if given.

        An `abridged` pass computes nothing of use, but meets every size of product and of collective.
        """
        tables, scratch = self.tables, self.scratch
        if shape.tokens_per_row > 1:
            self.drafter.propose(shape)
        prepare(self._launch, tables, scratch, shape)
        wanted = None if num_samples is None or self.drafter.reads_hidden else scratch.samples.tokens[:num_samples]
        batch, only = Batch(scratch.rows, scratch.tokens, shape), self._unlike_sublayers if abridged else ()
        self.model.forward(batch, self.hidden[: shape.num_tokens], wanted, only)

    def finish(self, num_rows: int, tokens_per_row: int) -> None:
        """Draws the next tokens, unless a later stage has, and advances the tables."""
        if self.model.head:
            self._draw(self.deal(num_rows, tokens_per_row))
        advance(self._launch, self.tables, self.scratch, num_rows, tokens_per_row)

    def deal(self, num_rows: int, tokens_per_row: int = 1) -> Deal:
        return Deal(self._collectives, num_rows, tokens_per_row)

    def _draw(self, deal: Deal) -> None:
        logits, samples = self.logits[: deal.hand_size], self.scratch.samples
        self.head(self.hidden.index_select(0, deal.hands(samples.tokens)), logits)
        if deal.num_hands == 1:
            sample(self._launch, logits, self.tables, samples)
        else:  # `drawn` is copied last, so the sampler may read the other fields ahead of its inputs
            sample(self._launch, logits, self.tables, own := Samples._make(map(deal.own, samples)))
            drawn = deal.collect(own.drawn[:, None]).flatten()
            samples.drawn[: len(drawn)] = drawn

    def warm_up_mixers(self, max_model_len: int) -> None:
        for mixer in {each.core: each for each in self._mixers}.values():
            mixer.warm_up(max_model_len)

    def run_every_size(self) -> None:
        """Inert steps that launch every variant which a step can: variants change only at a power of two."""
        for power in range((self.max_tokens - 1).bit_length() + 1):
            size = min(2**power, self.max_tokens)
            rows = min(size, self._config.num_slots)
            shape = Shape(size, rows, True, decode_contexts=(1,) * rows, prefills=(Prefill(0, 0, 1, 0),))
            self.forward(shape, abridged=True)
            self.drafter.follow(shape)
            if size < 2 * self._config.num_slots:
                self.finish(rows, 1)
        width = 1 + self._config.num_draft_tokens
        shape = Shape(width, width, False, width, (1,) * width, shares_prefixes=self.shares_prefixes)
        self.forward(shape, num_samples=1)
        self.drafter.follow(shape)


def _unlike_sublayers(model: Model, collectives: Collectives) -> list[int]:
    """One of each kind, and one for each core. The ranks of a stage agree, since each has its collectives."""
    by_core = {each.part.core: index for index, each in enumerate(model.sublayers) if isinstance(each.part, Mixer)}
    by_rank = collectives.exchange((collectives.stage, [*Inventory(model).unlike_sublayers(), *by_core.values()]))
    return sorted({index for stage, indices in by_rank if stage == collectives.stage for index in indices})
