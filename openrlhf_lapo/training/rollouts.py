"""From problems to scored groups: prompts, sampling and every reward channel."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from openrlhf_lapo.cluster import Slots
from openrlhf_lapo.grading.judges import open_judge
from openrlhf_lapo.methods.base import Budget, Group
from openrlhf_lapo.methods.gr3 import sigmoid_shaping
from openrlhf_lapo.problems.problem import Problem
from openrlhf_lapo.problems.prompts import Declaration
from openrlhf_lapo.sampling.base import EngineConfig, Request, Sampling
from openrlhf_lapo.sampling.graded import GradedSampler
from openrlhf_lapo.sampling.pool import SamplerPool
from openrlhf_lapo.settings import Eval, Rollout
from openrlhf_lapo.training.inputs import Inputs
from openrlhf_lapo.training.rewards import Attempt, Rewards


@dataclass(frozen=True)
class Task:
    problem: Problem
    budget: Budget | None = None
    declaration: Declaration | None = None


@dataclass(frozen=True)
class Sampled:
    group: Group
    attempts: list[Attempt]


class Rollouts:
    def __init__(self, stack: ExitStack, inputs: Inputs, slots: Slots, learner_bytes: int = 0) -> None:
        """Starts the engines, the graders and the rewards' actors, which end with `stack` and the slots."""
        settings, model = inputs.settings, inputs.model
        self._inputs, self._reward = inputs, settings.reward
        config = EngineConfig.of(model, settings.ds.param_dtype, inputs.sampler_context, settings.vllm, learner_bytes)
        self.pool = SamplerPool(slots, settings.sampler, config)
        self._sampler = GradedSampler(self.pool, stack.enter_context(open_judge(self._reward.judge)), model.tokenizer)
        self._rewards = Rewards(inputs, slots)

    def sample(
        self, tasks: Sequence[Task], options: Rollout | Eval, seed: Sequence[int], probes: int = 0
    ) -> list[Attempt]:
        """The attempts at each task in turn."""
        builder, size = self._inputs.prompts, options.n_samples_per_prompt
        texts = [builder.text(task.problem.question, task.declaration, task.problem.messages) for task in tasks]
        prompts = builder.encode(texts)
        expected = [task.budget.n if task.budget else options.max_new_tokens for task in tasks]
        seeds = np.random.default_rng(seed).integers(2**63, size=len(tasks) * size).tolist()
        requests = [
            Request(prompts[i // size], own, expected_tokens=expected[i // size]) for i, own in enumerate(seeds)
        ]
        golds = [task.problem.answer for task in tasks for _ in range(size)]
        sampling = Sampling(options.max_new_tokens, options.temperature, options.top_p, probes)
        attempts = {}
        for index, response in self._sampler.stream(requests, golds, sampling):
            task = index // size
            attempts[index] = self._rewards.submit(tasks[task].problem, texts[task], prompts[task], response)
        return [attempts[index] for index in range(len(requests))]

    def score(self, tasks: Sequence[Task], attempts: Sequence[Attempt]) -> tuple[list[Sampled], dict[str, float]]:
        """A group for each task, and further figures to log. With a reward model, the engines must be asleep."""
        channels, extras = self._rewards.collect(attempts)
        reward, shaped, size = self._reward, self._reward.shaped_channels, len(attempts) // len(tasks)
        extras |= {f"channel/{name}/raw": float(channels[name].mean()) for name in sorted(shaped)}
        sampled = []
        for number, task in enumerate(tasks):
            part = slice(number * size, (number + 1) * size)
            own = {name: values[part] for name, values in channels.items()}
            for name in shaped:
                own[name] = sigmoid_shaping(own[name], reward.sigmoid_temperature, reward.sigmoid_reference)
            lengths = np.array([attempt.response.length for attempt in attempts[part]], dtype=float)
            sampled.append(Sampled(Group(task.problem.id, lengths, own, task.budget), list(attempts[part])))
        return sampled, extras
