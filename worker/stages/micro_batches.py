"""Cuts a step into micro-batches, one for each stage, and joins their results.

Every rank sees the same plans and cuts them alike, so the scheduler knows nothing of stages.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from paceline.protocol import NO_TOKEN, Plan, PromptPooling, StepResult, TokenLogprobs

SMALLEST_PIECE = 256  # with fewer prompt tokens, a pass costs the reading of the weights whatever it computes


class MicroBatch(NamedTuple):
    plan: Plan  # a step's worth of the rows, or of pieces of their chunks
    rows: np.ndarray  # its rows' places in the whole plan
    draws: np.ndarray  # whether each row reaches its last token, and so needs to hear from the last stage


class Cutter:
    """A decoding row keeps its turn from step to step: its next token is back just when that turn comes again."""

    def __init__(self, num_slots: int, num_stages: int) -> None:
        self._num_turns = num_stages
        self._turns = np.zeros(num_slots, np.intp)
        self._admitted_lengths = np.zeros(num_slots, np.int32)

    def admit(self, plan: Plan) -> None:
        for admission in plan.admissions:
            self._admitted_lengths[admission.slot] = len(admission.tokens)

    def cut(self, plan: Plan) -> list[MicroBatch]:
        """Of the plan's first step, in the order in which they must run."""
        lengths = self._admitted_lengths[plan.slots]
        reading = plan.positions < lengths
        self._even_out(plan.slots[~reading])
        turns = self._turns[plan.slots]
        # A prompt may use blocks that another one writes in this very step, and that one then begins earlier.
        order = np.argsort(plan.positions, kind="stable")
        tokens = np.where(reading, plan.counts, 0)
        ends = np.empty_like(tokens)
        ends[order] = tokens[order].cumsum()
        quota = max(SMALLEST_PIECE, -(-int(ends.max()) // self._num_turns))
        self._turns[plan.slots[reading]] = (ends[reading] - 1) // quota  # in which each one's chunk ends
        batches = []
        for turn in range(self._num_turns):
            before, after = (np.clip(each * quota - (ends - tokens), 0, tokens) for each in (turn, turn + 1))
            if (counts := np.where(reading, after - before, turns == turn)).any():
                batches.append(_select(plan, plan.positions + before, counts, lengths))
        return batches

    def _even_out(self, slots: np.ndarray) -> None:
        """A row can take a later turn for nothing. For an earlier one the first stage has to wait, so that is rare."""
        turns = self._turns[slots]
        sizes = np.bincount(turns, minlength=self._num_turns)

        def move(source: int, target: int) -> bool:
            if narrows := sizes[source] - sizes[target] > 1:
                turns[np.flatnonzero(turns == source)[-1]] = target
                sizes[[source, target]] += -1, 1
            return narrows

        for source in range(self._num_turns):
            while move(source, source + int(sizes[source:].argmin())):
                pass
        if sizes.max() - sizes.min() > 1 + sizes.min() // 4:
            while move(int(sizes.argmax()), int(sizes.argmin())):
                pass
        self._turns[slots] = turns


def join(plan: Plan, batches: Sequence[MicroBatch], results: Sequence[StepResult]) -> StepResult:
    """The result that the plan's step would have given whole. The pieces of a chunk come in their order."""
    width = 1 + plan.num_draft_tokens
    tokens, statuses = np.full((len(plan.slots), width), NO_TOKEN, np.int32), np.zeros(len(plan.slots), np.int32)
    logprobs: dict[int, TokenLogprobs] = {}
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {scoring.row: [] for scoring in plan.scorings}
    sums: dict[int, list[np.ndarray]] = {pooling.row: [] for pooling in plan.poolings}
    for (part, rows, _), result in zip(batches, results, strict=True):
        tokens[rows], statuses[rows] = result.tokens.reshape(-1, width), result.statuses
        logprobs |= {int(rows[cell // width]) * width + cell % width: each for cell, each in result.logprobs.items()}
        for scoring, scores in zip(part.scorings, result.prompt_logprobs, strict=True):
            prompt_logprobs[rows[scoring.row]] += scores
        pooled = np.frombuffer(result.pooled, np.float32).reshape(len(part.poolings), -1) if part.poolings else ()
        for pooling, total in zip(part.poolings, pooled, strict=True):
            sums[rows[pooling.row]].append(total)
    return structs.replace(
        results[-1],
        tokens=tokens.ravel(),
        statuses=statuses,
        num_drafted=sum(result.num_drafted for result in results),
        logprobs=logprobs,
        prompt_logprobs=list(prompt_logprobs.values()),
        pooled=b"".join(np.sum(each, axis=0).tobytes() for each in sums.values()),
    )


def _select(plan: Plan, positions: np.ndarray, counts: np.ndarray, lengths: np.ndarray) -> MicroBatch:
    """Each of the arrays has an entry for every row of the plan. A row whose count is 0 is left out."""
    rows = np.concatenate([np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)])
    places, ends = {row: place for place, row in enumerate(rows.tolist())}, positions + counts
    limits = np.where(ends < plan.positions + plan.counts, ends, plan.limits)

    def overlap(row: int, first: int, count: int) -> range:
        return range(max(first, int(positions[row])), min(first + count, int(ends[row])))

    part = structs.replace(
        plan,
        slots=plan.slots[rows],
        positions=positions[rows],
        counts=counts[rows],
        limits=limits[rows],
        prefixes=plan.prefixes and plan.prefixes.of(rows),
        logprob_rows=[places[row] for row in plan.logprob_rows if row in places],
        scorings=[
            structs.replace(each, row=places[each.row], position=span.start + 1, count=len(span))
            for each in plan.scorings
            if (span := overlap(each.row, each.position - 1, each.count))  # a token is scored by the one before it
        ],
        poolings=[
            PromptPooling(places[each.row], span.start, len(span)) for each in plan.poolings if (span := overlap(*each))
        ],
    )
    return MicroBatch(part, rows, (ends >= lengths)[rows])
