"""Routes the driver's output to the generations that wait for it."""

from paceline.frontend.generation import Generation, Sample
from paceline.protocol import Output


class Tracker:
    """Knows the unfinished samples by request id. Output for any other id is late, and is dropped."""

    def __init__(self) -> None:
        self._samples: dict[int, Sample] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def track(self, generation: Generation) -> None:
        self._samples.update((sample.request.id, sample) for sample in generation.samples)

    def forget(self, generation: Generation) -> list[int]:
        """Returns the ids of its unfinished requests, which the caller must abort."""
        return [request.id for request in generation.requests if self._samples.pop(request.id, None)]

    def apply(self, output: Output) -> tuple[set[Generation], list[int]]:
        """Returns the generations that have news, and the ids that the caller must abort."""
        samples, logprobs = self._samples, output.logprobs
        changed: set[Generation] = set()
        aborts: list[int] = []
        for request_id, count in output.num_cached_tokens.items():
            if (sample := samples.get(request_id)) and sample.request.sample_index == 0:
                sample.generation.num_cached_tokens = count
        for request_id, scores in output.prompt_logprobs.items():
            if (sample := samples.get(request_id)) and sample.request.sample_index == 0:
                sample.add_prompt_logprobs(scores)
        for index, (request_id, token) in enumerate(zip(output.ids, output.tokens, strict=True)):
            if sample := samples.get(request_id):
                changed.add(sample.generation)
                if sample.add(token, logprobs.get(index)):
                    del samples[request_id]
                    aborts.append(request_id)
        for finish in output.finishes:
            if sample := samples.pop(finish.id, None):
                changed.add(sample.generation)
                if finish.reason == "stop" or finish.reason == "length":
                    sample.finish(finish.reason)
                else:
                    sample.generation.failure = finish
                    aborts += self.forget(sample.generation)
        return changed, aborts
