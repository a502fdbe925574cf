"""A step's metrics, and their way to the terminal, TensorBoard and Weights & Biases."""

import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import numpy as np

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.methods.base import Group, Outcome
from openrlhf_lapo.problems.problem import digest
from openrlhf_lapo.run_folder import RunFolder
from openrlhf_lapo.sampling.graded import Response
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.upstream import TensorboardLogger, WandbLogger

logger = logging.getLogger(__name__)


def rollout_metrics(
    responses: Sequence[Response], groups: Sequence[Group], outcomes: Sequence[Outcome]
) -> dict[str, float]:
    lengths = np.concatenate([group.lengths for group in groups])
    correct = np.concatenate([group.correct for group in groups]) > 0
    values: dict[str, Any] = {
        "accuracy": correct,
        "reward": np.concatenate([outcome.rewards for outcome in outcomes]),
        "length/mean": lengths,
        "length/correct": lengths[correct],
        "length/wrong": lengths[~correct],
        "truncated": [response.rollout.truncated for response in responses],
        "tied_groups": [not outcome.advantages.any() for outcome in outcomes],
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


@contextmanager
def timed(metrics: dict[str, Any], phase: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - started


class Reporter:
    def __init__(self, settings: Settings, run: RunFolder, total_steps: int) -> None:
        self._total_steps = total_steps
        self._times = deque([time.monotonic()], maxlen=21)
        # TensorBoard's files are rebuilt from metrics.jsonl, so that a resumed run shows each step once.
        shutil.rmtree(run.path / "tensorboard", ignore_errors=True)
        names = SimpleNamespace(tensorboard_dir=str(run.path), wandb=SimpleNamespace(run_name="tensorboard"))
        self._loggers = [TensorboardLogger(SimpleNamespace(logger=names))]
        for metrics in run.metrics():
            self._log(metrics)
        if settings.logger.wandb.project:
            self._loggers.append(_wandb_logger(settings, run))

    def report(self, metrics: Mapping[str, Any]) -> None:
        self._log(metrics)
        self._times.append(time.monotonic())
        pace = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
        left = timedelta(seconds=round(pace * (self._total_steps - metrics["step"])))
        logger.info(
            f"step {metrics['step']}/{self._total_steps}  accuracy {metrics['accuracy']:.1%}  "
            f"tokens {metrics['length/mean']:.0f}  truncated {metrics['truncated']:.1%}  "
            f"KL {metrics.get('kl', 0):.4f}  gap {metrics['logprob_gap']:.4f}  "
            f"{metrics['time/step']:.1f} s  {left} left"
        )

    def _log(self, metrics: Mapping[str, Any]) -> None:
        values = {name: value for name, value in metrics.items() if name not in ("version", "step")}
        for destination in self._loggers:
            destination.log_train(metrics["step"], values)

    def close(self) -> None:
        for destination in self._loggers:
            destination.close()


def _wandb_logger(settings: Settings, run: RunFolder) -> WandbLogger:
    import wandb

    # The same run folder continues the same W&B run.
    identity = digest(f"{run.path}{run.config_file.read_text()}")
    os.environ.update(WANDB_RUN_ID=identity, WANDB_RESUME="allow", WANDB_DIR=str(run.path))
    names = settings.logger.wandb.model_dump() | {"key": None}
    names["run_name"] = names["run_name"] or run.path.name
    args = SimpleNamespace(**settings.model_dump(mode="json"))
    args.logger = SimpleNamespace(wandb=SimpleNamespace(**names))
    try:
        return WandbLogger(args)
    except wandb.Error as error:
        raise InputError(f"Weights & Biases: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
