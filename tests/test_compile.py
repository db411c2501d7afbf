"""Every kernel through each target's real compiler.

A chip's full set of variants takes minutes, so by default two chips compile a sample. PACELINE_TEST_ALL_CHIPS=1 takes
the whole table, and the full set for one CDNA and one RDNA chip. `paceline kernels` compiles that for any chip.
"""

import json
import os
import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from paceline.commands import main
from paceline.device.chips import CHIPS, CPU
from paceline.hardware.binaries import KernelReport, compile_launch
from paceline.hardware.compile_report import Compiler
from tests.kernel_census import launched_kernels

ALL = [name for name, entry in CHIPS.items() if entry is not CPU]
ALL_CHIPS = os.environ.get("PACELINE_TEST_ALL_CHIPS") == "1"
NAMES = ALL if ALL_CHIPS else ["gfx942", "gfx1100"]
IN_FULL = ["gfx942", "gfx1201"] if ALL_CHIPS else []
# What of a variant decides most about its registers and its shared memory.
WEIGHTY = {"ROWS", "TILE", "WIDTH", "HEIGHT", "DEPTH", "TOKENS", "PER_WORD", "num_warps", "num_stages"}
NARROW = {"int8", "float8_e4m3fn", "float8_e4m3fnuz"}
RADEON = CHIPS["gfx1100"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def compiler():
    with Compiler() as compiler:
        yield compiler


def sample(launches):
    """The first launch of each kernel with each tile, in 8 bits and in more."""
    chosen = {}
    for each in launches:
        words = [word for word in each.variant.split() if word.partition("=")[0] in WEIGHTY | NARROW]
        chosen.setdefault((each.kernel, *words), each)
    return list(chosen.values())


def products_waits_and_jumps(chip, launch):
    """A letter for each of them in the PTX, in its order. Only products that read registers count."""
    pattern = r"(?P<p>wgmma\.mma_async\S+\s+\{[^}]*\},\s*\{)|(?P<w>wgmma\.wait_group\S+ 0;)|(?P<j>\bbra\b)"
    return "".join(each.lastgroup for each in re.finditer(pattern, compile_launch(chip, launch).asm["ptx"]))


def test_no_product_still_reads_decoded_weights_when_its_loop_turns(compiler):
    hopper = CHIPS["sm90"]
    packed = [each for each in sample(compiler.launches(hopper)) if "RUN=" in each.variant]
    orders = {each.variant: compiler._call(products_waits_and_jumps, hopper, each) for each in packed}
    assert sum("p" in each for each in orders.values()) > 5
    assert [variant for variant, order in orders.items() if "pj" in order] == []


@pytest.mark.parametrize("chip", NAMES)
def test_every_kernel_compiles_fits_and_spills_nothing(chip, compiler):
    entry = CHIPS[chip]
    launches = compiler.launches(entry)
    reports = compiler.inspect(entry, launches if chip in IN_FULL else sample(launches))
    assert [each for each in reports if each.violations] == []
    assert all(each.shared_bytes <= entry.shared_bytes for each in reports)
    assert entry.target != "hip" or {each.spills for each in reports} == {0}
    assert all(each.registers > 0 for each in reports)

    # A conversion that Triton makes in software shows as a binary about ten times the size of its 16-bit twin.
    for kernel in ("decode_spans", "prefill_tiles", "vector_product"):
        sizes = [
            (bool(NARROW & {*each.variant.split()}), each.instructions) for each in reports if each.kernel == kernel
        ]
        if sizes and entry.target == "hip":
            wide, narrow = (max(size for is_narrow, size in sizes if is_narrow == each) for each in (False, True))
            assert 100 < narrow < 4 * wide, kernel

    # Packed weights that went through shared memory once decoded would fill it beside the inputs.
    for each in (each for each in reports if each.kernel == "matrix_product" and "PER_WORD=8" in each.variant):
        sizes = dict(word.split("=") for word in each.variant.split() if "=" in word)
        if entry.matrix_instruction == "mfma" and sizes["TOKENS"] == "16":
            assert each.shared_bytes < 2 * int(sizes["DEPTH"]) * (int(sizes["HEIGHT"]) + 16), each.variant

    unused = {"_prefill_tiles"} if entry.prefill != "triton" else set()
    assert {each.kernel for each in reports} == {name.lstrip("_") for name in launched_kernels(entry) - unused}
    for kernel in {"_decode_spans", "_prefill_tiles"} - unused:
        variants = [each.variant for each in launches if each.kernel.name == kernel]
        found = {(word, "over-2GiB" in variant) for variant in variants for word in variant.split()}
        assert found >= {(f"SIZE={size}", large) for size in (64, 128, 256) for large in (False, True)}
        for each in (each for each in reports if each.kernel == kernel.lstrip("_")):
            assert (entry.matrix_instruction or "none") in (each.matrix_instruction or "none")


@pytest.mark.parametrize("chip", NAMES)
def test_float32_fits_into_shared_memory(chip, compiler):
    reports = compiler.inspect(CHIPS[chip], sample(compiler.launches(CHIPS[chip], torch.float32)), must_be_fast=False)
    words = {word for each in reports if each.kernel == "decode_spans" for word in each.variant.split()}
    assert {word for word in words if word.startswith("SIZE=")} == {f"SIZE={size}" for size in (64, 128, 256, 512)}
    assert [each for each in reports if each.violations] == []


def test_the_command_prints_an_object_for_each_binary(compiler, monkeypatch, capsys):
    launches = compiler.launches(RADEON, torch.bfloat16)[:2]
    monkeypatch.setattr("paceline.hardware.compile_report.Compiler", lambda: nullcontext(compiler))
    monkeypatch.setattr(compiler, "launches", lambda *_: launches)
    main(["kernels", "--arch", "gfx1100", "--json"])
    reports = json.loads(capsys.readouterr().out)
    assert [(each["architecture"], each["spills"], each["violations"]) for each in reports] == [("gfx1100", 0, [])] * 2


@pytest.fixture(scope="module")
def decode(compiler):
    """decode(entry, constants, options) reports on the Radeon's decode kernel, altered."""
    launches = compiler.launches(RADEON, torch.bfloat16)
    launch = next(each for each in launches if each.kernel.name == "_decode_spans" and "SIZE=128" in each.variant)
    places = {name: (index,) for index, name in enumerate(launch.signature)}

    def report(entry=RADEON, options=None, **constants):
        changed = launch.constants | {places[name]: value for name, value in constants.items()}
        altered = launch._replace(constants=changed, options=launch.options | (options or {}))
        return compiler.inspect(entry, [altered])[0]

    return report


def test_each_kind_of_violation_is_caught(decode):
    assert decode().violations == []
    assert "spills" in decode(TILE=64, options={"num_warps": 2}).violations[0]
    assert "shared memory" in decode(replace(RADEON, shared_bytes=1024)).violations[0]
    assert decode(replace(RADEON, name="gfx1030"), ROWS=4, TILE=16).violations == ["multiplies matrices without wmma"]
    assert "does not compile" in decode(TILE=24).violations[0]


class Fatal:
    """Ends the process that unpickles it, as an error in LLVM would."""

    def __reduce__(self):
        return os._exit, (134,)


def test_a_dead_compiler_costs_one_report(decode):
    assert decode(TILE=Fatal()).violations == ["does not compile: the compiler's process died"]
    assert decode().violations == []


def test_the_command_fails_on_a_violation_and_names_the_backends(monkeypatch, capsys):
    spilling = KernelReport(chip="gfx1030", kernel="draw", variant="", spills=3, violations=["spills 3 registers"])
    monkeypatch.setattr(Compiler, "report", lambda *_: [spilling])
    with pytest.raises(SystemExit, match="1 of 1 binaries have a violation: draw"):
        main(["kernels", "--arch", "gfx1030"])
    output = capsys.readouterr().out
    assert "triton decode and sdpa prefill" in output
    assert "VIOLATION: spills 3 registers" in output


@pytest.mark.parametrize("chip", ["gfx9420", "cpu"])
def test_the_command_refuses_a_chip_that_it_does_not_know(chip):
    with pytest.raises(SystemExit, match=f"'{chip}' is not in the table.*gfx942"):
        main(["kernels", "--arch", chip])
