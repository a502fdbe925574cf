"""Samples a group of responses for each problem, and grades them while sampling goes on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from openrlhf_lapo.grading.pool import Grader, Verdict
from openrlhf_lapo.problems.problem import Problem
from openrlhf_lapo.sampling.base import Request, Rollout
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
    grader: Grader
    tokenizer: Any

    def sample(
        self,
        problems: Sequence[Problem],
        prompts: Sequence[list[int]],
        group_size: int,
        seed: Sequence[int],
        probes_per_engine: int = 0,
    ) -> list[list[Response]]:
        """One list for each problem, in the order given. Probes are the rollouts that come with log-probs."""
        seeds = np.random.default_rng(seed).integers(2**63, size=len(problems) * group_size).tolist()
        probes = probes_per_engine * len(self.pool.actors)
        requests = [Request(prompts[i // group_size], seed, i < probes) for i, seed in enumerate(seeds)]
        pending = {}
        for index, rollout in self.pool.generate(requests):
            text = self.tokenizer.decode(rollout.token_ids, skip_special_tokens=True)
            pending[index] = rollout, text, self.grader.submit(problems[index // group_size].answer, text)
        ordered = (pending[index] for index in range(len(requests)))
        responses = [Response(rollout, text, verdict.result()) for rollout, text, verdict in ordered]
        return [responses[start : start + group_size] for start in range(0, len(responses), group_size)]
