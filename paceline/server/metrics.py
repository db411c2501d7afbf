"""What /metrics reports."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.server.timeline import Timeline
from paceline.server.vllm_metrics import under_vllm_name

Stats = Sequence[dict[str, int]]
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_LONG_SECONDS = (*_SECONDS, 300, 600, 1800)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_REASONS = ("stop", "length", "abort", "error")
_ERROR_STATUSES = (400, 401, 403, 404, 405, 408, 413, 429, 500, 503)
COUNTERS = {
    "prompt_tokens": "Prompt tokens admitted.",
    "prefix_hit_tokens": "Prompt tokens found in the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Requests taken out of the batch for lack of cache.",
    "steps": "Steps planned.",
    "plans": "Plans sent to the workers.",
    "restarts": "Times that the group's workers were replaced.",
    "draft_tokens": "Tokens drafted by speculation.",
    "accepted_draft_tokens": "Drafted tokens that were accepted.",
}
_GAUGES: dict[str, tuple[str, Callable[[dict[str, int]], float]]] = {
    "requests_running": ("Samples in the batch.", lambda stats: stats["running"]),
    "requests_waiting": ("Samples in the queue.", lambda stats: stats["waiting"]),
    "kv_cache_usage_ratio": (
        "Share of the cache's blocks that requests hold.",
        lambda stats: 1 - stats["free_blocks"] / stats["total_blocks"],
    ),
    "steps_per_plan": ("Mean steps a plan since start-up.", lambda stats: stats["steps"] / max(1, stats["plans"])),
    "draft_acceptance_ratio": (
        "Share of drafted tokens accepted since start-up.",
        lambda stats: stats["accepted_draft_tokens"] / max(1, stats["draft_tokens"]),
    ),
}


class Metrics(Collector):
    """`read_stats` gives each group's latest `Driver.stats()`, with "ready" added, or nothing while it loads."""

    def __init__(self, read_stats: Callable[[], Stats], model_name: str = "", vllm_names: bool = False) -> None:
        self._read_stats = read_stats
        self._model_name = model_name
        self._vllm_names = vllm_names
        self._measured = CollectorRegistry()  # by the front end, as yet without the model's name
        histogram, counter = self._histogram, self._counter
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to each prompt's first token.")
        self.token_gap = histogram("token_gap_seconds", "Between the steps that extend a prompt.")
        self.errors = counter("request_errors", "Requests refused or failed.", "status")
        self.disconnects = counter("disconnects", "Requests whose client left early.")
        self._finished = counter("requests_finished", "Samples that have ended.", "reason")
        self._duration = histogram("request_duration_seconds", "From arrival to a prompt's end.", _LONG_SECONDS)
        self._queue = histogram("request_queue_seconds", "From arrival to a prompt's first plan.", _LONG_SECONDS)
        self._prefill = histogram("request_prefill_seconds", "From that plan to the first token.", _LONG_SECONDS)
        self._decode = histogram("request_decode_seconds", "From the first token to the last.", _LONG_SECONDS)
        self._prompt_length = histogram("request_prompt_tokens", "The length of each prompt.", _TOKENS)
        self._reply_length = histogram("request_generated_tokens", "The length of each sample.", _TOKENS)
        for reason in _REASONS:  # or a rate would miss the first of each
            self._finished.labels(reason)
        for status in _ERROR_STATUSES:
            self.errors.labels(status)
        self._exported = CollectorRegistry()
        ProcessCollector(registry=self._exported)
        self._exported.register(self)

    def count_ending(self, timeline: Timeline, reasons: Sequence[str]) -> None:
        """Of a prompt, with a reason for each sample. One that was cut short would skew the histograms."""
        generation, first_s, last_s = timeline.generation, timeline.first_token_s, timeline.last_token_s
        for reason in reasons:
            self._finished.labels(reason).inc()
        if first_s is None or last_s is None or not {"stop", "length"}.issuperset(reasons):
            return
        self._duration.observe(last_s - timeline.arrived_s)
        self._decode.observe(last_s - first_s)
        if (queue_s := timeline.queue_s) is not None:
            self._queue.observe(queue_s)
            self._prefill.observe(first_s - timeline.arrived_s - queue_s)
        self._prompt_length.observe(len(generation.requests[0].prompt))
        for sample in generation.samples:
            self._reply_length.observe(len(sample.token_ids))

    def render(self) -> bytes:
        return generate_latest(self._exported)

    def collect(self) -> Iterator[Metric]:
        for family in (*self._measured.collect(), *self._of_groups()):
            family.samples = [
                sample._replace(labels={**sample.labels, "model_name": self._model_name}) for sample in family.samples
            ]
            yield family
            if self._vllm_names:
                yield from under_vllm_name(family)

    def _of_groups(self) -> Iterator[Metric]:
        groups = {}
        ready = GaugeMetricFamily("paceline_ready", "Whether the group can serve.", labels=["group"])
        for index, stats in enumerate(self._read_stats()):
            ready.add_metric([str(index)], stats.get("ready", 0))
            if stats:
                groups[str(index)] = stats
        yield ready
        for name, text in COUNTERS.items():
            counter = CounterMetricFamily(f"paceline_{name}", text, labels=["group"])
            for group, stats in groups.items():
                counter.add_metric([group], stats[name])
            yield counter
        for name, (text, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"paceline_{name}", text, labels=["group"])
            for group, stats in groups.items():
                gauge.add_metric([group], read(stats))
            yield gauge

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        return Histogram(f"paceline_{name}", text, buckets=buckets, registry=self._measured)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"paceline_{name}", text, labels, registry=self._measured)
