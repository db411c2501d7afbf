"""Decides how many steps a plan runs, and whether they draft, from what steps have cost and drafts have gained."""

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
# Drafts may lose only their credit, in plain steps. They earn it by saving time, and a little in every step.
FIRST_CREDIT, CREDIT_PER_STEP, MAX_CREDIT = 4.0, 0.015, 8.0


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
        # The same by the bits in the number of rows. Beside a plain step of many more rows, drafts would seem free.
        self._like_steps_s: defaultdict[int, dict[bool, float]] = defaultdict(dict)
        self._tokens_per_row = 1.0 + config.num_draft_tokens
        self._credit = FIRST_CREDIT
        self._steps_since_draft = 0
        self._drafted_last = False

    def num_draft_tokens(self, num_rows: int) -> int:
        """Drafts while that pays, and now and then to learn whether it would."""
        if not self._fits_drafts(num_rows):
            return 0
        if self._adaptive and (self._credit < 0 or False not in self._like_steps_s[num_rows.bit_length()]):
            return 0
        probing = self._steps_since_draft >= PROBE_INTERVAL_STEPS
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
        duration_s, like_s = max(duration_s, 1e-6), self._like_steps_s[num_rows.bit_length()]
        _smooth(self._step_s, drafting, duration_s)
        # A change of kind takes time, which drafts pay for, and which says nothing of the next steps. The drafter may
        # have to catch up, and a single step with drafts may be over before the host has the next plan ready.
        changed = drafting != self._drafted_last
        if not changed or duration_s < like_s.get(drafting, 0):
            _smooth(like_s, drafting, duration_s)
        if drafting:
            self._tokens_per_row = 0.8 * self._tokens_per_row + 0.2 * tokens_per_row
        if drafting or changed:
            self._credit += tokens_per_row - self._cost(duration_s, num_rows)
        self._credit, self._drafted_last = min(self._credit + CREDIT_PER_STEP, MAX_CREDIT), drafting

    def _fits_drafts(self, num_rows: int) -> bool:
        return self._max_draft_tokens > 0 and num_rows * (1 + self._max_draft_tokens) <= self._max_tokens

    def _drafts_pay(self, num_rows: int) -> bool:
        duration_s = self._like_steps_s[num_rows.bit_length()].get(True, 0)  # what is unknown gets tried
        return not self._adaptive or self._tokens_per_row > max(self._cost(duration_s, num_rows), 1.02)

    def _cost(self, duration_s: float, num_rows: int) -> float:
        """In plain steps."""
        plain_s = self._like_steps_s[num_rows.bit_length()].get(False)
        return min(duration_s / plain_s, self._highest_cost) if plain_s else 1.0


def _smooth(times_s: dict[bool, float], drafting: bool, duration_s: float) -> None:
    times_s[drafting] = 0.75 * times_s.get(drafting, duration_s) + 0.25 * duration_s
