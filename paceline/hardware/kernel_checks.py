"""Runs each Triton kernel and its torch form on the same inputs."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from paceline.attention.batch import Heads, Partition
from paceline.attention.launcher import Launcher
from paceline.config import SpeculativeConfig
from paceline.hardware.timing import capture
from paceline.hardware.workloads import AttentionProblem, Row, Workload
from paceline.sampling_params import SamplingParams
from paceline.worker import fp8
from paceline.worker.kernels import Kernels
from paceline.worker.kernels.operands import Experts, Linear, Norm, Scratch
from paceline.worker.tables import Tables

Pairs = Iterator[tuple[Tensor, ...]]  # a kernel's result, then its reference's

_BLOCK_SIZE = 16
_VOCAB_SIZE = 5120
_HEADS = Heads(4, 1, 128, 128**-0.5)
_PARTITION = Partition(4, 64, 32)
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
        self._forms = (Kernels(launch), Kernels(None))

    def by_name(self) -> dict[str, Callable[[], Pairs]]:
        return {
            "normalize": self._normalize,
            "linear": self._linear,
            "rotate_and_store": self._rotate_and_store,
            "mix_experts": self._mix_experts,
            "prepare": self._prepare,
            "draft": self._draft,
            "sample": self._sample,
            "advance": self._advance,
            "decode attention": partial(self._attend, _DECODES),
            "prefill attention": partial(self._attend, _PREFILLS),
            "linear in fp8": self._linear_in_fp8,
            "attention over fp8": partial(self._attend, [Row(90), Row(20, 37)], fp8_cache=True),
        }

    def capture_and_replay(self) -> Pairs:
        """Triton's kernels and the vendor's BLAS in one graph, replayed on new inputs."""
        inputs, layer, norm = self._random(300, 512), self._layer(256, 512), Norm(self._random(512), 1e-5)
        out, (kernels, reference) = self._random(300, 256), self._forms
        kernels.linear(inputs, layer, norm, out)
        graph = capture(lambda: kernels.linear(inputs, layer, norm, out))
        inputs.normal_()
        graph.replay()
        yield out, reference.linear(inputs, layer, norm)

    def _normalize(self) -> Pairs:
        inputs = self._random(3, 1000) + 1
        for norm in (Norm(self._random(1000), 1e-5), Norm(self._random(1000), 1e-5, self._random(1000))):
            yield tuple(kernels.normalize(inputs, norm) for kernels in self._forms)

    def _linear(self) -> Pairs:
        gated = self._layer(128, 1280)._replace(activation="silu", gated=True)
        plain, norm = self._layer(64, 1280), Norm(self._random(1280), 1e-5)
        for num_rows in (1, 5, 70):
            inputs, residual = self._random(num_rows, 1280), self._random(num_rows, 64)
            yield tuple(kernels.linear(inputs, gated, norm) for kernels in self._forms)
            yield tuple(kernels.linear(inputs, plain, None, residual.clone(), True) for kernels in self._forms)

    def _linear_in_fp8(self) -> Pairs:
        multiplied = self._launch.architecture.fp8
        weight, scales = fp8.quantize(self._layer(128, 1280).weight, multiplied or fp8.STANDARD)
        layer = Linear(weight, scales=scales, fp8_inputs=multiplied is not None)
        for num_rows in (1, 5, 70):
            inputs = self._random(num_rows, 1280)
            yield tuple(kernels.linear(inputs, layer) for kernels in self._forms)

    def _rotate_and_store(self) -> Pairs:
        workload, size = Workload([Row(40), Row(13, 6)], _BLOCK_SIZE), _HEADS.size
        batch = self._prepared(self._forms[1], workload)[1].batch
        norms, rotations = [Norm(self._random(size), 1e-6) for _ in range(2)], self._random(64, size).float().cos()
        qkv, cache = self._random(7, _HEADS.qkv_width), self._random(2, workload.num_blocks + 1, 1, _BLOCK_SIZE, size)
        copies = [(qkv.clone(), cache.clone()) for _ in self._forms]
        for kernels, (qkv, cache) in zip(self._forms, copies, strict=True):
            kernels.rotate_and_store(qkv, _HEADS, norms[0], norms[1], rotations, batch, cache)
        for actual, expected in zip(*copies, strict=True):
            yield actual.view(-1, size), expected.view(-1, size)

    def _mix_experts(self) -> Pairs:
        up, down = (self._layer(*sizes).weight.unflatten(0, (4, -1)) for sizes in ((4 * 256, 256), (4 * 256, 128)))
        experts = Experts(
            router=self._layer(4, 256), up=up, down=down, activation="silu", per_token=2, renormalize=True
        )
        for num_rows in (1, 9):
            inputs, scores = self._random(num_rows, 256), self._random(num_rows, 4)
            outs = [torch.empty_like(inputs) for _ in self._forms]
            for kernels, out in zip(self._forms, outs, strict=True):
                kernels.mix_experts(inputs, scores, experts, out, False)
            yield tuple(outs)

    def _prepare(self) -> Pairs:
        def outputs(kernels: Kernels) -> Tensor:
            scratch = self._prepared(kernels, Workload(_DECODES + _PREFILLS, _BLOCK_SIZE))[1]
            batch, samples = scratch.batch, (scratch.sample_tokens, scratch.sample_slots, scratch.sample_positions)
            return torch.cat([batch.token_ids, batch.token_slots, batch.positions, batch.locations, *samples])

        yield tuple(map(outputs, self._forms))

    def _draft(self) -> Pairs:
        def outputs(kernels: Kernels) -> Tensor:
            speculation = SpeculativeConfig()
            workload = Workload(_DECODES, _BLOCK_SIZE, 1 + speculation.num_speculative_tokens)
            tables, scratch = workload.place(_PARTITION, self._device)
            kernels.draft(tables, scratch, len(_DECODES), speculation)
            return torch.cat([scratch.row_drafts, tables.tokens.flatten()])

        yield tuple(map(outputs, self._forms))

    def _sample(self) -> Pairs:
        workload = Workload([Row(20, 1, params) for params in _SAMPLING], _BLOCK_SIZE)
        logits = 3 * self._random(len(_SAMPLING), _VOCAB_SIZE)

        def outputs(kernels: Kernels) -> Tensor:
            tables, scratch = self._prepared(self._forms[1], workload)
            kernels.sample(logits, tables, scratch)
            return scratch.sampled

        yield tuple(map(outputs, self._forms))

    def _advance(self) -> Pairs:
        def outputs(kernels: Kernels) -> Tensor:
            rows = [Row(20 + index, 1, params) for index, params in enumerate(_SAMPLING)]
            tables, scratch = self._prepared(self._forms[1], Workload(rows, _BLOCK_SIZE))
            scratch.sampled.fill_(7)
            kernels.advance(tables, scratch, len(rows), 1)
            changed = (tables.records, tables.tokens, tables.seen, scratch.results(len(rows), 1))
            return torch.cat([each.flatten() for each in changed])

        yield tuple(map(outputs, self._forms))

    def _attend(self, rows: list[Row], fp8_cache: bool = False) -> Pairs:
        workload = Workload(rows, _BLOCK_SIZE)
        problem = AttentionProblem(workload, _HEADS, 0, self._dtype, self._device, self._launch, fp8_cache)
        yield problem.bind(self._launch, "triton")(), problem.expected

    def _prepared(self, kernels: Kernels, workload: Workload) -> tuple[Tables, Scratch]:
        tables, scratch = workload.place(_PARTITION, self._device, _VOCAB_SIZE)
        kernels.prepare(tables, scratch, workload.shape, _BLOCK_SIZE)
        return tables, scratch

    def _layer(self, num_outputs: int, num_inputs: int) -> Linear:
        return Linear(self._random(num_outputs, num_inputs) * num_inputs**-0.5)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)
