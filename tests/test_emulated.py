"""Doctor's checks on the real binaries of a CDNA and an RDNA chip, emulated. PACELINE_TEST_ALL_CHIPS=1 turns it on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.device.chips import CHIPS
from tests.kernel_census import launched_kernels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("PACELINE_TEST_ALL_CHIPS") != "1", reason="set PACELINE_TEST_ALL_CHIPS=1"),
    pytest.mark.parametrize("chip", ["gfx942", "gfx1201"]),
]

# The kernels for which the emulator lacks an instruction, by chip. docs/hardware.md must name them.
NOT_EMULATED = {"gfx942": set(), "gfx1201": set()}


def emulate(*arguments):
    """In a process of its own, since this one defines its kernels for Triton's interpreter."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.emulator", *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True)
    assert result.returncode in (0, 1) and "Traceback" not in result.stderr, result.stderr
    return {each["check"]: each for each in map(json.loads, result.stdout.splitlines())}


def test_every_kernel_equals_its_reference(chip):
    results = emulate(chip)
    causes = {name: each["cause"] for name, each in results.items() if each["verdict"] != "passed"}
    assert [name for name in causes if results[name]["verdict"] == "failed"] == [], causes
    passed = {kernel for name in results.keys() - causes for kernel in results[name]["kernels"]}
    assert launched_kernels(CHIPS[chip]) - passed == NOT_EMULATED[chip], causes
    assert NOT_EMULATED[chip] or not causes


def test_damaged_binaries_are_caught(chip):
    results = emulate(chip, "--sabotage")
    assert {each["verdict"] for each in results.values()} == {"failed"}
    assert "off from the reference" in results["one matrix instruction less"]["cause"]
    assert "off from the reference" in results["one sum across lanes less"]["cause"]
    assert "race" in results["no barriers"]["cause"]
    assert "none of the launch's tensors" in results["no pointers loaded"]["cause"]
