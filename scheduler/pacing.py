"""Decides how many steps a plan runs, and whether they draft, from what steps have cost and drafts have gained."""

import enum
import math
from collections import defaultdict

from paceline.config import EngineConfig
from paceline.protocol import MAX_SPECULATIVE_TOKENS

MAX_STEPS = 16
OPEN_BUDGET_S = 0.005  # an arrival waits for up to two plans
CLOSED_BUDGET_S = 0.040  # nobody can be admitted: this only bounds the steps that run empty after an early stop
# Plans are short under speculation, to follow a reply in and out of copying, and to end soon after it does.
SPECULATIVE_STEPS = {False: 4, True: 2}  # by whether the plan drafts
PROBE_INTERVAL_STEPS = 12
PROBING_SHARE = 0.02  # of the time; a step that drafts in vain with a model can cost several plain ones


class _Step(enum.Enum):
    PLAIN = enum.auto()
    DRAFTING = enum.auto()
    RESUMING = enum.auto()  # the first to draft after plain ones, on which the drafter may have to catch up


class Pacer:
    def __init__(self, config: EngineConfig) -> None:
        self._fixed_steps = None if config.num_scheduler_steps == "auto" else config.num_scheduler_steps
        self._max_draft_tokens = config.num_draft_tokens
        self._max_tokens = min(MAX_SPECULATIVE_TOKENS, config.max_num_batched_tokens or MAX_SPECULATIVE_TOKENS)
        speculation = config.speculative_config
        self._adaptive = speculation is None or speculation.adaptive
        # A lookup adds next to nothing to a step, so a high cost is noise in the measurement.
        is_cheap = speculation is None or speculation.kind == "ngram"
        self._highest_cost = 1 + config.num_draft_tokens / 2 if is_cheap else math.inf
        self._step_s: dict[bool, float] = {}  # by whether the step verified drafts
        # By the bits in the number of rows: beside a plain step of many more rows, drafts would seem to cost nothing.
        self._times_s: defaultdict[int, dict[_Step, float]] = defaultdict(dict)
        self._drafted_last = False
        self._tokens_per_row = 1.0 + config.num_draft_tokens
        self._steps_since_draft = 0

    def num_draft_tokens(self, num_rows: int) -> int:
        """Drafts while that pays, and now and then to learn whether it would."""
        if not self._fits_drafts(num_rows):
            return 0
        if self._adaptive and _Step.PLAIN not in self._times_s[num_rows.bit_length()]:  # first learn what that costs
            return 0
        loss = self._cost(_Step.RESUMING, num_rows) - self._tokens_per_row
        probing = self._steps_since_draft >= max(PROBE_INTERVAL_STEPS, loss / PROBING_SHARE)
        return self._max_draft_tokens if probing or self._drafts_pay(num_rows) else 0

    def num_steps(self, num_rows: int, open_to_arrivals: bool, drafting: bool) -> int:
        if self._fixed_steps is not None:
            return self._fixed_steps
        budget_s = OPEN_BUDGET_S if open_to_arrivals else CLOSED_BUDGET_S
        if drafting and not self._drafts_pay(num_rows):
            return 1
        most = SPECULATIVE_STEPS[drafting] if self._adaptive and self._fits_drafts(num_rows) else MAX_STEPS
        return max(1, min(most, int(budget_s / self._step_s.get(drafting, budget_s))))

    def record_plan(self, num_steps: int, drafting: bool) -> None:
        self._steps_since_draft = 0 if drafting else self._steps_since_draft + num_steps

    def record_step(self, duration_s: float, drafting: bool, num_rows: int, tokens_per_row: float) -> None:
        """Takes in a step in which every row decoded."""
        duration_s = max(duration_s, 1e-6)
        step = _Step.PLAIN if not drafting else _Step.DRAFTING if self._drafted_last else _Step.RESUMING
        times_s, self._drafted_last = self._times_s[num_rows.bit_length()], drafting
        times_s[step] = _smoothed(times_s.get(step), duration_s)
        self._step_s[drafting] = _smoothed(self._step_s.get(drafting), duration_s)
        if drafting:
            self._tokens_per_row = 0.8 * self._tokens_per_row + 0.2 * tokens_per_row

    def _fits_drafts(self, num_rows: int) -> bool:
        return self._max_draft_tokens > 0 and num_rows * (1 + self._max_draft_tokens) <= self._max_tokens

    def _drafts_pay(self, num_rows: int) -> bool:
        # While it only probes, every step with drafts resumes, and the time of the others grows stale.
        cost = min(self._cost(_Step.DRAFTING, num_rows), self._cost(_Step.RESUMING, num_rows))
        return not self._adaptive or self._tokens_per_row > max(cost, 1.02)

    def _cost(self, step: _Step, num_rows: int) -> float:
        """In plain steps. One that is unknown is taken for cheap, so that it gets tried."""
        times_s = self._times_s[num_rows.bit_length()]
        if step not in times_s or _Step.PLAIN not in times_s:
            return 1.0
        return min(times_s[step] / times_s[_Step.PLAIN], self._highest_cost)


def _smoothed(mean: float | None, latest: float) -> float:
    return latest if mean is None else 0.75 * mean + 0.25 * latest
