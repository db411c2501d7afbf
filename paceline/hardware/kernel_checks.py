"""Runs each Triton kernel and its torch form on the same inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from paceline.attention.latent.layout import LatentHeads
from paceline.attention.paged.dispatch import Kind
from paceline.attention.paged.layout import Heads
from paceline.attention.paged.store import Turning, rotate_and_store
from paceline.attention.recurrent.layout import DeltaHeads
from paceline.checkpoint.spec import RoutingSpec
from paceline.config import SpeculativeConfig
from paceline.device import fp8
from paceline.device.capture import capture
from paceline.device.launcher import Launcher
from paceline.hardware.latent_problem import LatentProblem
from paceline.hardware.workloads import AttentionProblem, DeltaProblem, Row, Workload
from paceline.sampling_params import SamplingParams
from paceline.worker.formats.fp4 import MXFP4, NVFP4
from paceline.worker.formats.fp8 import Fp8
from paceline.worker.formats.integers import Integers
from paceline.worker.formats.plain import plain
from paceline.worker.ops.epilogue import Epilogue
from paceline.worker.ops.experts import Experts, Shared, mix_experts
from paceline.worker.ops.gate import gate_heads
from paceline.worker.ops.linear import Linear, linear
from paceline.worker.ops.norm import Norm, normalize
from paceline.worker.ops.routing import route
from paceline.worker.ops.spanning_norm import SpanningNorm, divide_by_roots, mean_squares
from paceline.worker.step.advance import advance
from paceline.worker.step.drafts import draft
from paceline.worker.step.prepare import prepare
from paceline.worker.step.sampler import sample
from paceline.worker.step.scratch import Scratch
from paceline.worker.step.tables import Tables

Pairs = Iterator[tuple[Tensor, ...]]  # a kernel's result, then its reference's

_BLOCK_SIZE = 16
_VOCAB_SIZE = 5120
_HEADS = Heads(4, 1, 128, 128**-0.5)
_GATED = Epilogue("silu", gated=True)
_DECODES = [Row(300), Row(1), Row(63)]
_PREFILLS = [Row(0, 37), Row(75, 150)]  # the second continues a prompt, off a tile's edge
_SAMPLING = [
    SamplingParams(temperature=0, repetition_penalty=1.5),
    SamplingParams(logit_bias={2: 3.0}),
    SamplingParams(top_p=0.6, frequency_penalty=1.0),
    SamplingParams(top_k=20, min_p=0.05),
]


class KernelChecks:
    def __init__(self, launch: Launcher, dtype: torch.dtype, device: torch.device) -> None:
        self._launch = launch
        self._dtype = dtype
        self._device = device
        self._forms = (launch, Launcher(launch.chip, launch.num_compute_units, runs_triton=False))

    def by_name(self) -> dict[str, Callable[[], Pairs]]:
        return {
            "normalize": self._normalize,
            "linear": self._linear,
            "linear without the BLAS": self._linear_without_blas,
            "rotate_and_store": self._rotate_and_store,
            "mix_experts": self._mix_experts,
            "prepare": self._prepare,
            "draft": self._draft,
            "sample": self._sample,
            "advance": self._advance,
            "decode attention": partial(self._attend, _DECODES),
            "prefill attention": partial(self._attend, _PREFILLS),
            "attention over a shared prefix": partial(self._attend, [Row(150), Row(144), Row(200)], shared_blocks=9),
            "latent attention": partial(self._attend_latent, 0),
            "sparse latent attention": partial(self._attend_latent, 32),
            "gated delta net": self._delta_net,
            "gate_heads": self._gate_heads,
            "norm across heads": self._spanning_norm,
            "linear in fp8": self._linear_in_fp8,
            "linear in 4 bits": self._linear_in_4_bits,
            "attention over fp8": partial(self._attend, [Row(90), Row(20, 37)], fp8_cache=True),
        }

    def capture_and_replay(self) -> Pairs:
        """Triton's kernels and the vendor's BLAS in one graph, replayed on new inputs."""
        inputs, layer, norm = self._random(300, 512), self._layer(256, 512), Norm(self._random(512), 1e-5)
        out, (launch, reference) = self._random(300, 256), self._forms
        linear(launch, inputs, layer, norm, out)
        torch.cuda.synchronize()
        graph = capture(lambda: linear(launch, inputs, layer, norm, out))
        inputs.normal_()
        graph.replay()
        yield out, linear(reference, inputs, layer, norm)

    def _normalize(self) -> Pairs:
        inputs = self._random(3, 1000) + 1
        for norm in (Norm(self._random(1000), 1e-5), Norm(self._random(1000), 1e-5, self._random(1000))):
            yield tuple(normalize(form, inputs, norm) for form in self._forms)

    def _linear(self) -> Pairs:
        gated, norm = self._layer(128, 1280)._replace(epilogue=_GATED), Norm(self._random(1280), 1e-5)
        bare = self._layer(64, 1280)
        for num_rows in (1, 5, 300):
            inputs, residual = self._random(num_rows, 1280), self._random(num_rows, 64)
            yield tuple(linear(form, inputs, gated, norm) for form in self._forms)
            yield tuple(linear(form, inputs, bare, None, residual.clone(), True) for form in self._forms)

    def _linear_without_blas(self) -> Pairs:
        """As after `paceline tune` has found the BLAS slower."""
        launch, reference = self._forms
        launch, layer = launch.with_chip(replace(launch.chip, most_plain_tokens=64)), self._layer(128, 384)
        for num_rows in (5, 40):
            inputs = self._random(num_rows, 384)
            yield linear(launch, inputs, layer), linear(reference, inputs, layer)

    def _linear_in_fp8(self) -> Pairs:
        layer = Linear(Fp8(self._launch.chip.fp8).quantize(self._layer(128, 1280).matrix.data))
        for num_rows in (1, 5, 70):
            inputs = self._random(num_rows, 1280)
            yield tuple(linear(form, inputs, layer) for form in self._forms)

    def _linear_in_4_bits(self) -> Pairs:
        values = self._layer(64, 384).matrix.data
        for matrix in (Integers(4).quantize(values, 128), MXFP4.quantize(values), NVFP4.quantize(values)):
            for num_rows in (3, self._launch.chip.most_packed_tokens + 1):
                inputs = self._random(num_rows, 384)
                yield tuple(linear(form, inputs, Linear(matrix)) for form in self._forms)

    def _rotate_and_store(self) -> Pairs:
        problem, size = self._attention([Row(40), Row(13, 6)]), _HEADS.size
        turning = Turning(self._random(size), self._random(size), 1e-6, self._random(64, size).float().cos())
        copies = [(problem.qkv.clone(), problem.cache.vectors.clone()) for _ in self._forms]
        for form, (qkv, vectors) in zip(self._forms, copies, strict=True):
            rotate_and_store(form, qkv, _HEADS, turning, problem.batch.tokens, problem.cache._replace(vectors=vectors))
        for actual, expected in zip(*copies, strict=True):
            yield actual.view(-1, size), expected.view(-1, size)

    def _mix_experts(self) -> Pairs:
        experts = Experts(self._layer(4 * 256, 256)._replace(epilogue=_GATED), self._layer(4 * 256, 128), 4)
        for num_rows, num_elsewhere in ((1, 0), (9, 0), (1, 2), (9, 2)):
            inputs, scores = self._random(num_rows, 256), self._random(num_rows, num_elsewhere + 4)
            if num_elsewhere:  # the first token takes one expert of another rank, and one of this
                scores[0, num_elsewhere - 1 : num_elsewhere + 1] = scores.max() + 1
            outs = [torch.empty_like(inputs) for _ in self._forms]
            for form, out in zip(self._forms, outs, strict=True):
                routes = route(form, scores, RoutingSpec(2), own=range(num_elsewhere, num_elsewhere + 4))
                mix_experts(form, inputs, routes, experts._replace(num_elsewhere=num_elsewhere), Shared(), out, False)
            yield tuple(outs)

    def _prepare(self) -> Pairs:
        def outputs(form: Launcher) -> Tensor:
            scratch = self._prepared(form, Workload(_DECODES + _PREFILLS, _BLOCK_SIZE))[1]
            return torch.cat([*scratch.rows, *scratch.tokens, *scratch.samples])

        yield tuple(map(outputs, self._forms))

    def _draft(self) -> Pairs:
        def outputs(form: Launcher) -> Tensor:
            speculation = SpeculativeConfig()
            tables, scratch = Workload(_DECODES, _BLOCK_SIZE, 1 + speculation.num_speculative_tokens).place(
                self._device
            )
            draft(form, tables, scratch, len(_DECODES), speculation)
            return torch.cat([scratch.row_drafts, tables.slots.tokens.flatten()])

        yield tuple(map(outputs, self._forms))

    def _sample(self) -> Pairs:
        workload = Workload([Row(20, 1, params) for params in _SAMPLING], _BLOCK_SIZE)
        logits = 3 * self._random(len(_SAMPLING), _VOCAB_SIZE)

        def outputs(form: Launcher) -> Tensor:
            tables, scratch = self._prepared(self._forms[1], workload)
            sample(form, logits, tables, scratch.samples)
            return scratch.samples.drawn

        yield tuple(map(outputs, self._forms))

    def _advance(self) -> Pairs:
        def outputs(form: Launcher) -> Tensor:
            rows = [Row(20 + index, 1, params) for index, params in enumerate(_SAMPLING)]
            tables, scratch = self._prepared(self._forms[1], Workload(rows, _BLOCK_SIZE))
            scratch.samples.drawn.fill_(7)
            advance(form, tables, scratch, len(rows), 1)
            changed = (tables.slots.records, tables.slots.tokens, tables.slots.seen, scratch.results(len(rows), 1))
            return torch.cat([each.flatten() for each in changed])

        yield tuple(map(outputs, self._forms))

    def _delta_net(self) -> Pairs:
        workload, heads = (
            Workload([Row(9), Row(0), Row(0, 37), Row(75, 70)], _BLOCK_SIZE),
            DeltaHeads.of(2, 4, 128, 128, 4, 0),
        )
        problem = DeltaProblem(workload, heads, self._dtype, self._device)
        yield from zip(*map(problem.run, self._forms), strict=True)

    def _gate_heads(self) -> Pairs:
        heads, gates = self._random(3, 640), self._random(3, 1024)[:, :640]
        yield tuple(gate_heads(form, heads.clone(), gates, "sigmoid") for form in self._forms)
        norm = Norm(self._random(128), 1e-6)
        yield tuple(gate_heads(form, heads.clone(), gates, "silu", norm) for form in self._forms)

    def _spanning_norm(self) -> Pairs:
        norm, original = SpanningNorm(self._random(1280), 1e-6, 1024, 1 / 1024, 1 / 512), self._random(3, 1536)
        copies = [original.clone() for _ in self._forms]
        for form, qkv in zip(self._forms, copies, strict=True):
            divide_by_roots(form, qkv, norm, mean_squares(form, qkv, norm))
        yield tuple(copies)

    def _attend(self, rows: list[Row], fp8_cache: bool = False, shared_blocks: int = 0) -> Pairs:
        problem = self._attention(rows, fp8_cache, shared_blocks)
        yield problem.bind("triton")(), problem.expected

    def _attend_latent(self, num_selected: int) -> Pairs:
        workload = Workload([Row(150), Row(31, 3), Row(9, 12)], _BLOCK_SIZE)
        heads = LatentHeads(10, 512, 64, 128, 128, 0.05, num_selected)
        yield tuple(map(LatentProblem(workload, heads, self._dtype, self._device).run, self._forms))

    def _attention(self, rows: list[Row], fp8_cache: bool = False, shared_blocks: int = 0) -> AttentionProblem:
        kind = Kind(_HEADS, 0, self._dtype, (self._launch.chip.fp8 or fp8.STANDARD) if fp8_cache else self._dtype)
        workload = Workload(rows, _BLOCK_SIZE, shared_blocks=shared_blocks)
        return AttentionProblem(workload, kind, self._launch, self._device)

    def _prepared(self, form: Launcher, workload: Workload) -> tuple[Tables, Scratch]:
        tables, scratch = workload.place(self._device, _VOCAB_SIZE)
        prepare(form, tables, scratch, workload.shape)
        return tables, scratch

    def _layer(self, num_outputs: int, num_inputs: int) -> Linear:
        return Linear(plain(self._random(num_outputs, num_inputs) * num_inputs**-0.5))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)
