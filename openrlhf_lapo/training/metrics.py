"""What is logged about a step's responses. docs/runs.md defines each key."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openrlhf_lapo.methods.base import Outcome
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.rollouts import Sampled


def rollout_metrics(sampled: Sequence[Sampled], settings: Settings) -> dict[str, float]:
    """Over everything that was sampled, before any group filtering."""
    groups, responses = [one.group for one in sampled], [a.response for one in sampled for a in one.attempts]
    lengths = np.concatenate([group.lengths for group in groups])
    values: dict[str, Any] = {
        "length/mean": lengths,
        "truncated": [response.rollout.truncated for response in responses],
        "exceed": lengths > settings.length_limit,
        **{f"channel/{name}": np.concatenate([g.channels[name] for g in groups]) for name in groups[0].channels},
    }
    if (right := _right(sampled, settings)) is not None:
        values |= {
            "accuracy": right,
            "joint": right & ~values["exceed"],
            "length/correct": lengths[right],
            "length/wrong": lengths[~right],
            "budget/distance": [
                abs(length - group.budget.n)
                for group in groups
                if group.budget and group.budget.solved
                for length in group.correct_lengths
            ],
        }
    means = {name: float(np.mean(value)) for name, value in values.items() if len(value)}
    return means | {
        "length/median": float(np.median(lengths)),
        "grader_timeouts": sum(response.verdict.timed_out for response in responses),
    }


def _right(sampled: Sequence[Sampled], settings: Settings) -> NDArray[np.bool_] | None:
    """None where the main reward is a score."""
    if settings.reward.sources["correct"].target == "tool_call":
        return np.array([attempt.response.verdict.correct for one in sampled for attempt in one.attempts])
    if all(one.group.is_right_or_wrong for one in sampled):
        return np.concatenate([one.group.correct for one in sampled]) > 0
    return None


def outcome_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {
        "reward": float(np.concatenate([outcome.rewards for outcome in outcomes]).mean()),
        "tied_groups": float(np.mean([not outcome.advantages.any() for outcome in outcomes])),
    }


def validation_metrics(sampled: Sequence[Sampled], extras: dict[str, float], settings: Settings) -> dict[str, float]:
    """Rates in percent, as in `lapo eval`."""
    found = rollout_metrics(sampled, settings) | extras
    rates = {"pass1": "accuracy", "truncated": "truncated", "exceed": "exceed", "joint": "joint"}
    metrics = {name: 100 * found[key] for name, key in rates.items() if key in found}
    metrics |= {"tokens": found["length/mean"]} | {key: found[key] for key in found if key.startswith("channel/")}
    return {f"eval/{name}": value for name, value in metrics.items()}


@contextmanager
def timed(metrics: dict[str, Any], phase: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = metrics.get(f"time/{phase}", 0) + time.perf_counter() - started
