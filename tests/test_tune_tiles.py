"""The search for tiles, with real kernels and made-up times."""

import json
import math

import msgspec
import pytest
import torch

from paceline.commands import main
from paceline.commands.tune import tune
from paceline.config import EngineConfig
from paceline.device.chip_changes import CHANGEABLE, changed, entries
from paceline.device.chips import CHIPS, CPU
from paceline.device.launcher import Launcher
from paceline.device.tiles import Tile
from paceline.device.tuning_file import agreed_tunings, read_tunings, store_changes, tuning_path
from paceline.errors import EngineError
from paceline.hardware.tuner import attention, problems, specimen, tiles
from paceline.hardware.tuner.knobs import KNOBS
from paceline.hardware.tuner.specimen import Specimen
from paceline.hardware.tuner.trials import on_fresh_memory
from paceline.worker import startup
from paceline.worker.collectives import Collectives
from tests.checkpoints import tiny_config
from tests.device_state import DEVICE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(DEVICE.type != "cpu", reason="its tiles are those of the interpreter"),
]


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_TUNING_FILE", str(tmp_path / "tuning.json"))


class Clocked(Launcher):
    """Interprets kernels, except while it is timed. Then a launch only costs what `cost` says."""

    def __init__(self, monkeypatch, cost, after=lambda *_: None):
        super().__init__(CPU, num_compute_units=4)
        self.cost, self.after, self.costs, self.timing = cost, after, [], []
        monkeypatch.setattr(tiles, "seconds_per_call", self.seconds)

    def run(self, kernel, grid, arguments, keywords):
        if self.timing:
            self.costs.append(self.cost(kernel.fn.__name__, arguments, keywords))
        else:
            super().run(kernel, grid, arguments, keywords)
            self.after(kernel.fn.__name__, arguments, keywords)

    def seconds(self, work, device, captured):
        self.timing.append(True)
        self.costs.clear()
        work()
        self.timing.clear()
        return 1 + sum(self.costs)


@pytest.fixture
def layers(tiny, monkeypatch):
    """layers(name, launch, *fields) gives the first layer of a tiny model, of which only `fields` are tuned."""

    def make(name, launch, *wanted):
        monkeypatch.setattr(specimen, "_NUM_LAYERS", 4 if "delta_tiles" in wanted else 1)
        monkeypatch.setattr(problems, "_PRODUCT_TOKENS", (1, 2, 4, 8, 16))
        monkeypatch.setattr(problems, "_EXPERT_TOKENS", (2,))
        monkeypatch.setattr(tiles, "KNOBS", [knob for knob in KNOBS if knob.field in wanted])
        return Specimen(EngineConfig(model=tiny(name)[0], max_model_len=32, max_num_seqs=1), DEVICE, launch)

    return make


def search(layers, monkeypatch, deadline_s=math.inf):
    monkeypatch.setattr(tiles.TileTuner, "_require_start", lambda self: None)
    trials = []
    return tiles.TileTuner(layers, trials.append).run(deadline_s), trials


def test_a_tile_moves_to_the_fastest_right_one_and_unused_entries_stay(layers, monkeypatch):
    """Fewer rows are faster, but 16 compute wrongly. No problem has enough tokens for the entry of 64."""

    def spoil(kernel, arguments, keywords):
        if keywords.get("HEIGHT") == 16:
            arguments[5].mul_(1.01)

    launch = Clocked(monkeypatch, lambda kernel, arguments, keywords: keywords.get("HEIGHT", 0), spoil)
    changes, trials = search(layers("qwen3-moe", launch, "expert_tiles", "narrow_vector_tiles"), monkeypatch)
    assert changes == {"expert_tiles.16": CPU.expert_tiles[16]._replace(rows=32)}
    assert {trial.settings.rows for trial in trials if "off from the reference" in trial.problem} == {16}
    assert len(set(trials)) == len(trials)


def test_a_candidate_cannot_pass_on_the_results_of_another():
    assert on_fresh_memory(lambda: torch.empty(1000)).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_blas_takes_over_where_it_is_faster(layers, monkeypatch):
    """The BLAS costs nothing, and Triton's product saves time up to 4 tokens."""

    def cost(kernel, arguments, keywords):
        return 0 if kernel != "_matrix_product" else -0.1 if arguments[4] <= 4 else 0.1

    changes, _ = search(layers("llama", Clocked(monkeypatch, cost), "most_plain_tokens"), monkeypatch)
    assert changes == {"most_plain_tokens": 4}


def test_a_gain_within_the_noise_changes_nothing(layers, monkeypatch):
    launch = Clocked(monkeypatch, lambda kernel, arguments, keywords: -1e-3 * keywords.get("num_warps", 0))
    changes, trials = search(layers("llama", launch, "vector_tiles"), monkeypatch)
    assert min(trials, key=lambda trial: trial.seconds).settings.num_warps == 2
    assert changes == entries(CPU, "vector_tiles")


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("qwen3.5-moe", "delta_tiles"),
        ("deepseek-v3", "latent_tiles"),
        ("deepseek-v3", "expanded_tiles"),
        ("deepseek-v3.2", "index_tile"),
    ],
)
def test_each_kernel_of_a_mixer_is_tuned(layers, monkeypatch, name, field):
    monkeypatch.setattr(tiles, "_MAX_PASSES", 1)
    launch = Clocked(monkeypatch, lambda kernel, arguments, keywords: 8 / keywords.get("num_warps", 8))
    model = layers(name, launch, field)
    model.workloads = {phase: each[:1] for phase, each in model.workloads.items()}
    changes, trials = search(model, monkeypatch)
    assert changes == {key: tile._replace(num_warps=2 * tile.num_warps) for key, tile in entries(CPU, field).items()}
    assert [trial for trial in trials if trial.problem] == []


def test_a_4_bit_model_gets_its_own_tiles_and_threshold(tiny, layers, monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "_MAX_PASSES", 1)

    def cost(kernel, arguments, keywords):
        return 1 / keywords["num_warps"] if kernel == "_matrix_product" else 0

    launch = Clocked(monkeypatch, cost)
    layers("llama", launch, "packed_tiles", "most_packed_tokens", "vector_tiles", "product_tiles")
    monkeypatch.setattr(problems, "_PRODUCT_TOKENS", (1, 8, 32))
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    tiny_config("llama", intermediate_size=64, quantization_config=awq).save_pretrained(tmp_path)
    changes, trials = search(Specimen(EngineConfig(model=str(tmp_path), max_model_len=32), DEVICE, launch), monkeypatch)
    faster = {name: tile._replace(num_warps=2 * tile.num_warps) for name, tile in entries(CPU, "packed_tiles").items()}
    assert changes == faster | {"most_packed_tokens": 16}
    assert [trial for trial in trials if trial.problem] == []


def test_nothing_is_begun_after_the_deadline(layers, monkeypatch, caplog):
    assert search(layers("llama", Clocked(monkeypatch, None), "vector_tiles"), monkeypatch, 0) == ({}, [])
    assert "time is up" in caplog.text
    with pytest.raises(SystemExit, match="--budget-s must be 0 or more, not nan"):
        main(["tune", "model", "--budget-s", "nan"])


@pytest.mark.parametrize("breaks_a_step", [False, True])
def test_winners_reach_the_engine_only_if_a_whole_step_runs_with_them(tiny, layers, monkeypatch, breaks_a_step):
    def refuse(kernel, arguments, keywords):  # only a whole step adds a product to the residual
        if breaks_a_step and kernel == "_vector_product" and keywords["num_warps"] > 1 and arguments[4].accumulate:
            raise RuntimeError("out of resources")

    launch = Clocked(monkeypatch, lambda kernel, arguments, keywords: keywords["num_warps"] != 2, refuse)
    model = layers("llama", launch, "vector_tiles")
    monkeypatch.setattr(attention.AttentionTuner, "run", lambda self: attention.table_settings(CPU, 64, False))
    if breaks_a_step:
        with pytest.raises(EngineError, match="not stored: out of resources"):
            tune(model, math.inf)
    else:
        tune(model, math.inf)
    assert len(read_tunings().attention) == 1
    *_, launch, info = startup.start(EngineConfig(model=tiny()[0], max_model_len=32), Collectives(DEVICE))
    assert launch.chip.vector_tiles[1024].num_warps == (1 if breaks_a_step else 2)
    assert ("tiles measured by paceline tune" in info.description) != breaks_a_step


@pytest.fixture
def key(tiny):
    config = EngineConfig(model=tiny()[0])
    return startup.model_key(config, startup.read_model(config), CPU)


def test_changes_hold_only_for_what_was_measured(tiny, key):
    for field in key.__struct_fields__:
        value = getattr(key, field)
        other = {bool: not value, int: 3, str: "gfx942"}[type(value)]
        store_changes(msgspec.structs.replace(key, **{field: other}), {"most_plain_tokens": 8})
    config = EngineConfig(model=tiny()[0], max_model_len=32)
    assert startup.start(config, Collectives(DEVICE))[-2].chip is CPU


def test_the_stored_format_and_a_later_run_that_adds_to_it(key):
    store_changes(key, {"most_plain_tokens": 8})
    store_changes(key, {"delta_tiles.solve": Tile(0, 0, 2, 1)})
    changes = {"most_plain_tokens": 8, "delta_tiles.solve": [0, 0, 2, 1, 0]}
    models = [{"key": msgspec.to_builtins(key), "changes": changes}]
    assert json.loads(tuning_path().read_text()) == {"version": 1, "entries": [], "models": models}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"wave_size": 32}, "no setting wave_size"),
        ({"vector_tiles.7": [8, 512, 1, 1]}, "no setting vector_tiles.7"),
        ({"most_plain_tokens": 24}, "powers of two"),
        ({"most_plain_tokens": [8, 512, 1, 1]}, "cannot be"),
        ({"expert_tiles.16": [0, 64, 1, 1]}, "cannot be"),
        ({"expert_tiles.16": [64, 64, 1, 0]}, "cannot be"),
    ],
)
def test_a_file_with_a_bad_change_is_ignored(key, caplog, changes, cause):
    models = [{"key": msgspec.to_builtins(key), "changes": changes}]
    tuning_path().write_text(json.dumps({"version": 1, "entries": [], "models": models}))
    assert agreed_tunings(CPU, lambda own: [own]).models == {}
    assert cause in caplog.text


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_every_entry_has_candidates_that_the_file_accepts(chip):
    for knob in KNOBS:
        for name, present in entries(chip, knob.field).items():
            first, *others = knob.candidates(present)
            assert first == present and len(others) >= 2
            assert all(entries(changed(chip, {name: each}), knob.field)[name] == each for each in others)


def test_every_table_of_tiles_is_tuned():
    attentions = {name for name in CHANGEABLE if name.endswith(("prefill_tiles", "shared_tiles", "decode_tiles"))}
    assert {knob.field for knob in KNOBS} == CHANGEABLE - attentions
