"""What a rank keeps on its device, and the commands that give it up, take it back and replace the weights.

Tensors stay what they are throughout: only the memory behind them comes and goes. Ranks agree before anything changes.
"""

import torch

from paceline.protocol import Command, Holding, LoadWeights, Outcome, Sleep, Wake
from paceline.worker.inventory import Inventory
from paceline.worker.rank import Rank
from paceline.worker.reloading import Reloader
from paceline.worker.step.graphs import Graphs
from paceline.worker.step.stepper import Stepper
from paceline.worker.tensors import Tensors
from paceline.worker.vacancy import Vacancy


class Residence:
    """Make it before the stepper has a cache. A command that asks for what already holds does nothing."""

    def __init__(self, rank: Rank, tensors: Tensors, stepper: Stepper, graphs: Graphs) -> None:
        self._weights = Inventory(stepper.model)
        drafting, own = Inventory(stepper.draft_model).tensors if stepper.draft_model else [], self._weights.tensors
        self._drafting = list(set(drafting) - set(own))  # no `load_weights` brings them back, so a sleep keeps them
        self._reloader = Reloader(rank, stepper.model.layers, tensors, self._weights)
        self._stepper = stepper
        self._graphs = graphs
        self._collectives = rank.collectives
        self._vacancies: dict[Holding, Vacancy] = {}
        self._had_graphs = False

    def obey(self, command: Command) -> Outcome:
        match command:
            case Sleep(keeps_weights):
                outcome = self._sleep(keeps_weights)
            case Wake(holdings):
                outcome = self._wake(holdings)
            case LoadWeights():
                outcome = self._load(command)
        if self._collectives.device.type != "cpu":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        self._collectives.exchange(None)  # one rank answers for all
        return outcome

    def _sleep(self, keeps_weights: bool) -> Outcome:
        self._had_graphs |= bool(self._graphs)
        self._graphs.release()  # they hold the addresses of what goes
        if "kv_cache" not in self._vacancies:
            self._vacancies["kv_cache"] = Vacancy(list(self._stepper.planes))
        if "weights" not in self._vacancies:
            tensors = self._weights.tensors + self._drafting
            self._vacancies["weights"] = Vacancy(tensors, tensors if keeps_weights else self._drafting)
        elif not keeps_weights:
            self._vacancies["weights"].keep_only(self._drafting)
        return Outcome()

    def _wake(self, holdings: frozenset[Holding]) -> Outcome:
        own, wanted = Outcome(), {name: each for name, each in self._vacancies.items() if name in holdings}
        try:
            for vacancy in wanted.values():
                vacancy.allocate()
        except torch.OutOfMemoryError as error:
            own = Outcome(
                f"rank {self._collectives.world_rank} has no room to wake up, and sleeps on: {error}", "memory"
            )
        if (outcome := self._agree(own)).problem:
            for vacancy in wanted.values():
                vacancy.free()
            return outcome
        for name in wanted:
            self._vacancies.pop(name).fill()
        if self._had_graphs and not self._vacancies:
            self._had_graphs = False
            self._graphs.capture(self._collectives)
        return outcome

    def _load(self, command: LoadWeights) -> Outcome:
        try:
            staged = self._reloader.stage(command)
        except (ValueError, OSError) as error:
            return self._agree(Outcome(str(error), "files" if isinstance(error, OSError) else "values"))
        if not (outcome := self._agree(Outcome())).problem:
            self._reloader.commit(staged)
        return outcome

    def _agree(self, own: Outcome) -> Outcome:
        outcomes = (Outcome(*each) for each in self._collectives.exchange((own.problem, own.blames)))
        return next((each for each in outcomes if each.problem), own)
