"""Takes requests in, hands plans out, and turns step results into confirmed output."""

import hashlib
import itertools
import random
import time
from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from paceline.config import EngineConfig
from paceline.protocol import NO_TOKEN, STOPPED, Adapter, EngineInfo, Finish, Masks, Output, Plan, Request, StepResult
from paceline.scheduler.cache.cache import Cache
from paceline.scheduler.pacing import Pacer
from paceline.scheduler.planner import Planner
from paceline.scheduler.readouts import commit_readouts
from paceline.scheduler.requests import Guide, RequestState, WaitingQueue
from paceline.scheduler.slots import Slots

PLANS_IN_FLIGHT = 2
COUNTERS = ("steps", "plans", "preemptions", "prompt_tokens", "prefix_hit_tokens", "generated_tokens")
DRAFT_COUNTERS = ("draft_tokens", "accepted_draft_tokens")


class _Flight(NamedTuple):
    plan: Plan
    slots: np.ndarray  # the plan's, in the type that NumPy indexes fastest with
    tenancies: np.ndarray  # of the plan's slots when it was made: a row whose slot has changed hands is ignored
    request_ids: list[int]
    prefills: bool


class Scheduler:
    """Results must be committed in the order of their plans and steps."""

    def __init__(self, config: EngineConfig, info: EngineInfo, offline: bool) -> None:
        self._config = config
        self._offline = offline
        self._seeds = random.Random(config.seed)
        self._arrivals = itertools.count()
        self._counters = Counter(dict.fromkeys(COUNTERS + DRAFT_COUNTERS, 0))
        self._waiting = WaitingQueue()
        self._pacer = Pacer(config)
        self._flights: deque[_Flight] = deque()
        self._last_masked_plan = -1
        self._cache_hits: dict[int, int] = {}
        self._admitted_s: dict[int, float] = {}
        self._attach(info)

    def _attach(self, info: EngineInfo) -> None:
        config = self._config
        self._max_model_len = info.max_model_len
        self._any_token = b"\xff" * -(-info.vocab_size // 8)
        self._cache = Cache(config, info)
        self._slots = Slots(config, info.max_model_len, self._cache)
        self._planner = Planner(config, info.max_model_len, self._slots, self._cache, self._waiting, self._pacer)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._slots.states or self._flights)

    @property
    def awaits_results(self) -> bool:
        return bool(self._flights)

    def new_state(self, request: Request, guide: Guide | None = None, adapter: Adapter | None = None) -> RequestState:
        """Fixes a request's place in the order of arrival, and its seed."""
        params, num_prompt_tokens = request.params, len(request.prompt)
        seed = (request.fallback_seed or self._seeds.getrandbits(63)) if params.seed is None else params.seed
        digest = hashlib.sha256(f"{seed} {request.sample_index}".encode()).digest()
        room = self._max_model_len - num_prompt_tokens
        # A request that only scores or pools its prompt also samples once; the front end drops that token.
        num_new_tokens = max(1, room if params.max_tokens is None else min(room, params.max_tokens))
        return RequestState(
            request=request,
            order=(request.priority, next(self._arrivals)),
            noise_key=int.from_bytes(digest[:8], "little"),
            max_length=num_prompt_tokens + num_new_tokens,
            tokens=np.array(request.prompt + request.generated, np.int32),
            guide=guide,
            adapter=adapter,
            started=bool(request.generated),
        )

    def add(self, state: RequestState) -> None:
        self._waiting.push(state)

    def abort(self, request_id: int) -> None:
        """Does nothing for a request that has already finished."""
        if (slot := self._slots.slot_of.get(request_id)) is not None:
            self._slots.release(slot)
        self._waiting.remove(request_id)
        self._cache_hits.pop(request_id, None)
        self._admitted_s.pop(request_id, None)

    def plan(self) -> Plan | None:
        """The next plan, which must then be sent, or None if there is none to send yet."""
        if len(self._flights) >= PLANS_IN_FLIGHT:
            return None
        plan = self._planner.plan(self._counters["plans"], drained=not self._flights, offline=self._offline)
        if plan is None:
            return None
        for admission in plan.admissions:
            state = self._slots.states[admission.slot]
            if not state.started:
                state.started, self._admitted_s[state.request.id] = True, time.monotonic()
                self._counters.update(prompt_tokens=admission.num_prompt_tokens, prefix_hit_tokens=admission.computed)
                if admission.computed:
                    self._cache_hits[state.request.id] = admission.computed
        self._counters["plans"] += 1
        self._counters["steps"] += plan.num_steps
        slots = plan.slots.astype(np.intp)
        tenancies, request_ids = self._slots.tenancies[slots], self._slots.request_ids[slots].tolist()
        self._flights.append(_Flight(plan, slots, tenancies, request_ids, bool(plan.counts[-1] > 1)))
        return plan

    def masks(self) -> Masks | None:
        """What the oldest plan in flight waits for, once. Ask after `plan` and after `commit`, and send them."""
        if not self._flights or not (plan := self._flights[0].plan).masked_slots or plan.id == self._last_masked_plan:
            return None
        self._last_masked_plan, flight = plan.id, self._flights[0]
        owned = flight.slots[self._slots.tenancies[flight.slots] == flight.tenancies].tolist()
        guides = {slot: self._slots.states[slot].guide for slot in owned}
        return Masks([guide.mask() if (guide := guides.get(slot)) else self._any_token for slot in plan.masked_slots])

    def commit(self, result: StepResult) -> Output:
        table, flight = self._slots, self._flights[0]
        plan, width = flight.plan, 1 + flight.plan.num_draft_tokens
        owned = table.tenancies[flight.slots] == flight.tenancies
        cells = ((result.tokens != NO_TOKEN) & (owned.repeat(width) if width > 1 else owned)).nonzero()[0]
        if width == 1 and len(cells) == len(flight.slots):  # the usual step needs no selection
            slots, tokens, request_ids = flight.slots, result.tokens, flight.request_ids.copy()
        else:
            slots, tokens = flight.slots[cells // width], result.tokens[cells]
            request_ids = table.request_ids[slots].tolist()
        if width == 1:
            num_rows = len(slots)
            table.append(slots, tokens)
        else:
            columns = cells % width
            num_rows = int(np.count_nonzero(columns == 0))
            for column in range(width):
                table.append(slots[columns == column], tokens[columns == column])

        output = Output(request_ids, tokens.tolist(), num_cached_tokens=self._cache_hits, admitted_s=self._admitted_s)
        self._cache_hits, self._admitted_s = {}, {}
        if scores := result.logprobs:
            output.logprobs = {index: scores[cell] for index, cell in enumerate(cells.tolist()) if cell in scores}
        if result.prompt_logprobs or result.pooled:
            states = {row: table.states[flight.slots[row]] for row in owned.nonzero()[0].tolist()}
            commit_readouts(plan, result, states, output)
        for row in result.statuses.nonzero()[0].tolist():
            if owned[row]:
                request_id = table.release(int(plan.slots[row])).request.id
                output.finishes.append(Finish(request_id, "stop" if result.statuses[row] == STOPPED else "length"))
        if plan.masked_slots:
            self._advance_guides(slots, tokens, output)
        self._record_step(flight, result, len(tokens), num_rows)
        if result.step == plan.num_steps - 1:
            self._retire()
        return output

    def restart(self, info: EngineInfo) -> tuple[list[RequestState], list[RequestState]]:
        """Starts over on new workers with an empty cache.

        Returns, for the caller to add again, the requests of the plans that were in flight, and all others.
        """
        table = self._slots
        involved = {
            slot
            for flight in self._flights
            for slot in flight.slots[table.tenancies[flight.slots] == flight.tenancies].tolist()
        }
        suspects = [table.release(slot) for slot in sorted(involved)]
        others = [table.release(slot) for slot in list(table.states)] + self._waiting.take_all()
        self._flights.clear()
        self._counters["preemptions"] += self._planner.num_preemptions
        self._attach(info)
        return suspects, others

    def stats(self) -> dict[str, int]:
        return {
            **self._counters,
            "preemptions": self._counters["preemptions"] + self._planner.num_preemptions,
            "running": len(self._slots.states),
            "waiting": len(self._waiting),
            "free_blocks": self._cache.num_free_blocks,
            "total_blocks": self._cache.num_blocks,
        }

    def _advance_guides(self, slots: np.ndarray, tokens: np.ndarray, output: Output) -> None:
        guided = self._slots.guided[slots]
        for slot, token in zip(slots[guided].tolist(), tokens[guided].tolist(), strict=True):
            state = self._slots.states.get(slot)
            if state is not None and state.guide is not None and (problem := state.guide.accept(token)):
                self._slots.release(slot)
                output.finishes.append(Finish(state.request.id, "invalid", problem))

    def _record_step(self, flight: _Flight, result: StepResult, num_tokens: int, num_rows: int) -> None:
        self._counters["generated_tokens"] += num_tokens
        if result.num_drafted:
            self._counters.update(draft_tokens=result.num_drafted, accepted_draft_tokens=num_tokens - num_rows)
        if num_rows and (result.step > 0 or not flight.prefills):
            plan = flight.plan
            self._pacer.record_step(
                result.duration_s, plan.num_draft_tokens > 0, len(plan.slots), num_tokens / num_rows
            )

    def _retire(self) -> None:
        self._flights.popleft()
        if self._config.num_draft_tokens:
            # `planned` counted on every draft being accepted. Pull it back to what is still possible.
            table = self._slots
            reach = sum(flight.plan.num_steps * (1 + flight.plan.num_draft_tokens) for flight in self._flights)
            np.minimum(
                table.planned, table.length - 1 + reach, out=table.planned, where=table.length > table.admitted_length
            )
