import json
import math
from types import SimpleNamespace

import msgspec
import pytest
import torch

from paceline.attention.paged import triton_decode
from paceline.commands import main
from paceline.config import EngineConfig
from paceline.device.chips import CHIPS, CPU
from paceline.device.tiles import Tile
from paceline.device.tuning import Settings, key_for, table_settings
from paceline.device.tuning_file import Tunings, agreed_tunings, read_tunings, store_tuning, tuning_path
from paceline.hardware.tuner import attention, specimen, timing
from paceline.hardware.tuner.specimen import Specimen
from paceline.hardware.tuner.trials import attempt
from paceline.worker import startup
from paceline.worker.collectives import Collectives
from tests.device_state import DEVICE, TORCH, launcher

MI300 = CHIPS["gfx942"]
KEY = key_for(MI300, torch.bfloat16, "auto", 128, 4)
SETTINGS = Settings(
    decode="reference",
    decode_tile=Tile(16, 128, 2, 2),
    decode_programs_per_unit=3,
    prefill="sdpa",
    prefill_tile=Tile(32, 16, 2, 1, 2),
)


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_TUNING_FILE", str(tmp_path / "new" / "tuning.json"))
    return tuning_path()


def alone(value):
    return [json.loads(json.dumps(value))]


def test_the_stored_format(tuning_file):
    store_tuning(KEY, SETTINGS)
    key = {"chip": "gfx942", "triton": KEY.triton, "dtype": "bfloat16", "kv_cache_dtype": "auto"}
    key |= {"head_size": 128, "queries_per_kv_head": 4}
    settings = {"decode": "reference", "decode_tile": [16, 128, 2, 2, 0], "decode_programs_per_unit": 3}
    settings |= {"prefill": "sdpa", "prefill_tile": [32, 16, 2, 1, 2]}
    assert json.loads(tuning_file.read_text()) == {"version": 1, "entries": [{"key": key, "settings": settings}]}


def test_the_file_is_in_the_cache_folder_by_default(monkeypatch, tmp_path):
    monkeypatch.delenv("PACELINE_TUNING_FILE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert tuning_path() == tmp_path / "paceline" / "tuning.json"


@pytest.mark.parametrize(
    "change",
    [
        {"chip": "gfx950"},
        {"triton": "1.0"},
        {"dtype": "float16"},
        {"kv_cache_dtype": "fp8"},
        {"head_size": 64},
        {"queries_per_kv_head": 8},
    ],
)
def test_a_result_applies_only_to_what_was_measured(tiny, change):
    config = EngineConfig(model=tiny()[0], max_model_len=64, max_num_seqs=2)
    key = key_for(CPU, torch.float32, "auto", head_size=16, queries_per_kv_head=3)
    store_tuning(other := msgspec.structs.replace(key, **change), SETTINGS)
    assert "paceline tune" not in startup.start(config, Collectives(torch.device("cpu")))[-1].description
    store_tuning(key, SETTINGS)
    assert read_tunings().attention.keys() == {key, other}
    info = startup.start(config, Collectives(torch.device("cpu")))[-1]
    assert "reference decode and sdpa prefill (measured by paceline tune)" in info.description


def test_the_first_ranks_file_decides():
    first = alone(msgspec.to_builtins({"version": 1, "entries": [{"key": KEY, "settings": SETTINGS}]}))
    assert agreed_tunings(MI300, lambda own: [*first, own]).attention == {KEY: SETTINGS}
    store_tuning(KEY, SETTINGS)
    assert agreed_tunings(MI300, lambda own: [{"version": 1, "entries": []}, own]) == Tunings({}, {})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"sdpa"', '"flash"', "flash"),
        ("32,", "33,", "powers of two"),
        ('"entries"', "", "malformed"),
    ],
)
def test_an_unusable_file_is_ignored_by_the_engine_and_kept_by_the_command(tuning_file, caplog, old, new, cause):
    store_tuning(KEY, SETTINGS)
    tuning_file.write_text(text := tuning_file.read_text().replace(old, new))
    assert agreed_tunings(MI300, alone) == Tunings({}, {})
    assert cause in caplog.text
    with pytest.raises(SystemExit, match=f"tuning.json.*{cause}"):
        main(["tune", "model"])
    assert tuning_file.read_text() == text


@pytest.mark.skipif(DEVICE.type != "cpu", reason="there is a GPU")
def test_the_command_needs_a_gpu(tiny, tuning_file):
    with pytest.raises(SystemExit, match="tuning needs a GPU"):
        main(["tune", tiny()[0]])
    assert not tuning_file.exists()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="its tiles are those of the interpreter")
def test_the_fastest_right_candidate_wins(tiny, monkeypatch):
    """With made-up times. The tile that seems fastest decodes wrongly, and all ways to prefill tie."""
    real_decode, last = triton_decode.decode, {}

    def decode(launch, tile, partition, lists, operands, *rest):
        last["columns"] = tile.columns
        real_decode(launch, tile, partition, lists, operands, *rest)
        if tile.columns == 64:
            operands.out.mul_(1.01)

    def seconds(work, device, captured):
        last.clear()
        work()
        return {16: 1.0, 32: 2.0, 64: 0.1}.get(last.get("columns"), 1.5)

    monkeypatch.setattr(triton_decode, "decode", decode)
    monkeypatch.setattr(attention, "seconds_per_call", seconds)
    monkeypatch.setattr(attention, "_neighbours", lambda tile, _: [tile._replace(columns=n) for n in (32, 16, 64)])
    monkeypatch.setattr(specimen, "_NUM_LAYERS", 1)
    trials, config = [], EngineConfig(model=tiny()[0], max_model_len=32, max_num_seqs=1, tensor_parallel_size=2)
    best = attention.AttentionTuner(Specimen(config, DEVICE, launcher()), trials.append).run()

    assert (best.decode, best.decode_tile.columns) == ("triton", 16)  # against the table's sdpa and 32
    assert (best.prefill, best.prefill_tile) == (CPU.prefill, CPU.prefill_tiles[1024])
    failed = [trial for trial in trials if trial.problem]
    assert {(trial.settings.decode_tile.columns, trial.seconds) for trial in failed} == {(64, math.inf)}
    assert "off from the reference by 1.00%" in failed[0].problem


@pytest.mark.parametrize("name", ["gemma3", "qwen3-moe-some-dense", "qwen3.5-moe"])
def test_a_model_whose_layers_differ_can_be_cut_short(tiny, name):
    config = EngineConfig(model=tiny(name)[0], max_model_len=32, max_num_seqs=1, dtype="float32")
    layers = Specimen(config, DEVICE, TORCH)
    stepper, workload = layers.stepper(TORCH, "sdpa"), layers.workloads["prefill"][0]
    stepper.tables.apply(workload.plan(stepper.layout.groups))
    stepper.forward(workload.shape)
    assert stepper.hidden[: workload.shape.num_tokens].norm(dim=1).min() > 0


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_the_tables_setting_is_among_the_candidates(chip):
    table = table_settings(chip, 128 * chip.dtype.itemsize, False)
    for phase in ("decode", "prefill"):
        candidates = list(attention._candidates(phase, table).values())
        assert table in candidates
        assert len(candidates) >= 8


def test_timing_takes_the_best_sample_for_one_call(monkeypatch):
    clock, costs = [0.0], iter([100.0, *[3.0] * 8, *[2.0] * 8, *[5.0] * 24])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    assert timing.seconds_per_call(lambda: clock.insert(0, clock[0] + next(costs)), DEVICE, captured=False) == 2.0


def test_a_candidate_that_does_not_compile_costs_one_line(capsys):
    def measure(_):
        print("all of its assembly")
        raise RuntimeError("too many registers\nand how to report that")

    assert attempt("prefill", "a tile", None, measure).problem == "RuntimeError: too many registers"
    assert capsys.readouterr().out == ""


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3.5-moe"])
def test_the_command_stores_a_result(tiny, name):
    main(["tune", tiny(name)[0], "--max-num-seqs", "4"])
    assert [key.chip for part in read_tunings() for key in part] == [launcher().chip.name] * 2
