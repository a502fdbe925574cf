"""Fills a run's reward channels. Users' functions, servers and reward models are called from Ray actors."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from openrlhf_lapo.cluster import Slots
from openrlhf_lapo.errors import RewardError, RunError
from openrlhf_lapo.grading.functions import FunctionReward, Score
from openrlhf_lapo.grading.sources import Source
from openrlhf_lapo.grading.tools import TOOL_CHANNELS
from openrlhf_lapo.methods.base import Floats
from openrlhf_lapo.problems.problem import Problem
from openrlhf_lapo.problems.prompts import as_chat
from openrlhf_lapo.sampling.graded import Response
from openrlhf_lapo.training.inputs import Inputs
from openrlhf_lapo.watch import get, watch

_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class Attempt:
    problem: Problem
    prompt: str
    prompt_ids: list[int]
    response: Response
    turn: int
    """Its place in the order of arrival."""
    calls: dict[str, Any]
    """By channel, the rewards that are being worked out elsewhere."""


class Rewards:
    """The actors end with this object."""

    def __init__(self, inputs: Inputs, slots: Slots) -> None:
        settings = inputs.settings
        self._settings, self._tokenizer = settings, inputs.model.tokenizer
        self._sources = settings.reward.sources
        self._actors: dict[str, list[Any]] = {}
        self._turn = itertools.count()
        loading = []
        for name, source in self._sources.items():
            if source.kind == "model":
                self._actors[name] = _model_actors(slots)
                arguments: Any = inputs.reward_models[name].path, slots.device, settings.reward.trust_remote_code
            elif source.kind != "built_in":
                self._actors[name] = _function_actors(source, settings.reward.workers)
                arguments = _absolute(source), settings.reward.timeout_s
            loading += [actor.load.remote(*arguments) for actor in self._actors.get(name, [])]
            watch(f"the reward {name!r}", self._actors.get(name, []))
        get(loading)

    def submit(self, problem: Problem, prompt: str, prompt_ids: list[int], response: Response) -> Attempt:
        """Starts the calls that can overlap with sampling."""
        calls, turn = {}, next(self._turn)
        if names := [name for name, source in self._sources.items() if source.kind in ("function", "remote")]:
            query = self._tokenizer.decode([*prompt_ids, *response.rollout.token_ids.tolist()])
            for name in names:
                actors = self._actors[name]
                calls[name] = actors[turn % len(actors)].score.remote(query, prompt, problem.label)
        return Attempt(problem, prompt, prompt_ids, response, turn, calls)

    def collect(self, attempts: Sequence[Attempt]) -> tuple[dict[str, Floats], dict[str, float]]:
        """Each channel's values, and the means of the further figures that rewards gave."""
        arrival = sorted(range(len(attempts)), key=lambda index: attempts[index].turn)
        channels, extras = {}, {}
        for name, source in self._sources.items():
            if source.kind == "built_in":
                channels[name] = np.array([self._built_in(source.target, one) for one in attempts], dtype=float)
                continue
            with self._blaming(name):
                if source.kind == "model":
                    scores = self._from_model(name, attempts)
                else:
                    # In that order each call is awaited while it runs, so that the time limit is its own.
                    found = {i: get(attempts[i].calls[name], self._settings.reward.timeout_s) for i in arrival}
                    scores = [found[index] for index in range(len(attempts))]
            channels[name] = np.array([score.value for score in scores])
            for key in sorted({key for score in scores for key in score.extras}):
                extras[f"channel/{name}/{key}"] = float(np.mean([s.extras[key] for s in scores if key in s.extras]))
        if self._settings.reward.truncated_is_wrong:
            truncated = np.array([attempt.response.rollout.truncated for attempt in attempts])
            channels["correct"][truncated] = -3 if self._sources["correct"].target == "tool_call" else 0
        return channels, extras

    def _built_in(self, name: str, attempt: Attempt) -> float:
        if name == "math":
            return attempt.response.verdict.correct
        if name == "length":
            return attempt.response.length <= self._settings.length_limit
        return TOOL_CHANNELS[name](attempt.problem.answer, attempt.response.text)

    def _from_model(self, name: str, attempts: Sequence[Attempt]) -> list[Score]:
        chats = [
            [*as_chat(one.problem.question, one.problem.messages), {"role": "assistant", "content": one.response.text}]
            for one in attempts
        ]
        count = len(self._actors[name])
        shares = get([actor.score.remote(chats[first::count]) for first, actor in enumerate(self._actors[name])])
        return [shares[index % count][index // count] for index in range(len(chats))]

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            limit = self._settings.reward.timeout_s
            raise RunError(f"the reward {name!r} gave no answer within --reward.timeout_s {limit:g}") from None
        except RewardError as error:
            raise RunError(f"the reward {name!r} failed: {error}") from None


def _absolute(source: Source) -> Source:
    if source.kind != "function":
        return source
    return Source("function", str(Path(source.target).expanduser().resolve()), source.function)


def _function_actors(source: Source, workers: int | None) -> list[Any]:
    # On this node, where the file is and where localhost means what the user meant.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote = ray.remote(num_cpus=0, scheduling_strategy=here)(FunctionReward)
    if source.kind == "remote":
        return [remote.options(max_concurrency=workers or _REQUESTS_AT_ONCE).remote()]
    # Processes, not threads: a function may use alarms, hold the interpreter's lock, or crash.
    return [remote.remote() for _ in range(workers or min(max(len(os.sched_getaffinity(0)) // 2, 1), 8))]


def _model_actors(slots: Slots) -> list[Any]:
    from openrlhf_lapo.grading.reward_model import RewardModel

    return [slots.remote(RewardModel).options(**slots.place(index)).remote() for index in range(slots.count)]
