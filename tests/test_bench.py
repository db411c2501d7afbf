import json

import pytest

from paceline.commands import main
from tests.checkpoints import SMOLLM, save_tiny


def test_latency_on_random_tokens(tiny, capsys):
    main(["bench", "latency", tiny()[0], "--input-tokens", "40", "--output-tokens", "5", "--device", "cpu"])
    report = json.loads(capsys.readouterr().out)
    assert (report["num_requests"], report["input_tokens"], report["output_tokens"]) == (1, 40, 5)
    assert report["output_tokens_per_s"] == pytest.approx(5 / report["duration_s"])
    assert 0 < report["median_first_token_s"] < report["duration_s"]


def test_throughput_on_sharegpt_skips_what_does_not_fit(tmp_path, capsys):
    save_tiny("llama", tmp_path, vocab_size=49152)
    turns = [["one two", "three four five"], ["alone"], ["long " * 300, "yes"], ["six", "seven eight"]]
    dataset = tmp_path / "data.json"
    dataset.write_text(json.dumps([{"conversations": [{"from": "x", "value": text} for text in row]} for row in turns]))
    command = [
        "bench",
        "throughput",
        str(tmp_path),
        "--tokenizer",
        SMOLLM,
        "--dataset",
        str(dataset),
        "--device",
        "cpu",
    ]
    main([*command, "--max-num-seqs", "2", "--num-requests", "2"])
    report = json.loads(capsys.readouterr().out)
    assert (report["input_tokens"], report["output_tokens"]) == (3, 5)
    with pytest.raises(SystemExit, match="has 2 conversations that fit"):
        main([*command, "--max-num-seqs", "2"])
    dataset.write_text('[{"conversations": 3}]')
    with pytest.raises(SystemExit, match="not in ShareGPT's format"):
        main(command)
