"""Samples responses, and grades them while sampling goes on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from openrlhf_lapo.grading.judges import Judge
from openrlhf_lapo.grading.pool import Verdict
from openrlhf_lapo.sampling.base import Request, Rollout, Sampling
from openrlhf_lapo.sampling.pool import SamplerPool


@dataclass(frozen=True)
class Response:
    rollout: Rollout
    text: str
    verdict: Verdict

    @property
    def length(self) -> int:
        return len(self.rollout.token_ids)


@dataclass(frozen=True)
class GradedSampler:
    pool: SamplerPool
    grader: Judge
    tokenizer: Any

    def stream(
        self, requests: Sequence[Request], golds: Sequence[str], sampling: Sampling
    ) -> Iterator[tuple[int, Response]]:
        """Yields each request's index and response as it finishes."""
        for finished in self.pool.generate(requests, sampling):
            texts = [self.tokenizer.decode(rollout.token_ids, skip_special_tokens=True) for _, rollout in finished]
            verdicts = self.grader.grade((golds[index], text) for (index, _), text in zip(finished, texts, strict=True))
            for (index, rollout), text, verdict in zip(finished, texts, verdicts, strict=True):
                yield index, Response(rollout, text, verdict)
