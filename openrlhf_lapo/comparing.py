"""Trains a list of methods over several seeds from one base model, evaluates them, and writes one report."""

import logging
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.comparison import Entry, Plan
from openrlhf_lapo.evaluation.planning import load_benchmarks
from openrlhf_lapo.evaluation.protocol import PAPER_BENCHMARKS, Protocol
from openrlhf_lapo.evaluation.results import EVAL_FOLDER
from openrlhf_lapo.methods import method_type
from openrlhf_lapo.recipes import load_settings, parse_overrides
from openrlhf_lapo.settings import Eval, Settings

logger = logging.getLogger(__name__)

_BASE = f"base/{EVAL_FOLDER}"
# One method with other values of these would be measured in another way, or would overwrite another's folder.
_THE_SAME_FOR_ALL = ("reward.length_limit", "reward.compliance", "actor.model_name_or_path", "method.name")
_SET_HERE = {"method.name": "--methods", "train.seed": "--seeds", "stop_after_step": "Ctrl-C"}


def parse_entries(labels: Sequence[str], seeds: Sequence[int]) -> list[Entry]:
    """A label is `NAME` or `NAME:key=value,key=value`, with a method's constants or any dotted settings as keys.

    A second stage starts from the nearest first stage before it in the list. If there is none, one is added.
    """
    entries: list[Entry] = []

    def add(label: str) -> None:
        name, _, listed = label.partition(":")
        method = method_type(name)
        if method.follows and not any(entry.method == method.follows for entry in entries):
            add(method.follows)
        follows = next((entry.label for entry in reversed(entries) if entry.method == method.follows), None)
        changes: dict[str, Any] = {}
        for change in filter(None, listed.split(",")):
            key, equals, value = change.strip().partition("=")
            if not equals or key in (*_THE_SAME_FOR_ALL, *_SET_HERE, "run_dir"):
                raise InputError(f"{label}: {change!r} cannot be set for one method. Write NAME:key=value,key=value.")
            is_constant = key.split(".")[0] in method.model_fields or key.split(".")[0] not in Settings.model_fields
            changes |= parse_overrides([f"--{'method.' if is_constant else ''}{key}", *value.split()])
        folder = re.sub(r"[^\w.=-]+", "+", label).strip(".+")
        runs = {seed: f"{folder}/seed_{seed}" for seed in seeds}
        if any(entry.runs == runs for entry in entries):
            raise InputError(f"{label} is in --methods twice, or after the stage that starts from it. List it once.")
        entries.append(Entry(label, name, changes, follows, runs))

    for label in labels:
        add(label)
    return entries


@dataclass(frozen=True)
class Comparison:
    recipe: str
    overrides: Mapping[str, Any]
    """For all methods. A method's constant goes to those that have it."""
    entries: Sequence[Entry]
    folder: Path
    benchmarks: Sequence[str] | None = None
    samples: int | None = None
    max_problems: int | None = None
    keep_checkpoints: bool = False

    def runs(self) -> list[Settings]:
        """In the order of training: seed by seed, so that a comparison cut short still has every method."""
        for key, option in _SET_HERE.items():
            if key in self.overrides:
                raise InputError(f"a comparison takes no --{key}. Use {option}.")
        for key in self.overrides:
            if not any(_applies(key, entry) for entry in self.entries):
                raise InputError(f"none of the methods has --{key}. `lapo train --help` lists their constants.")
        return [self._settings(entry, seed) for seed in self.entries[0].runs for entry in self.entries]

    def _settings(self, entry: Entry, seed: int) -> Settings:
        values = {key: value for key, value in self.overrides.items() if _applies(key, entry)} | entry.changes
        values |= {"method.name": entry.method, "train.seed": seed, "run_dir": str(self.folder / entry.runs[seed])}
        values.setdefault("logger.wandb.run_name", entry.runs[seed])
        if entry.follows:
            (first,) = (other for other in self.entries if other.label == entry.follows)
            values["actor.model_name_or_path"] = str(self.folder / first.runs[seed])
        return load_settings(self.recipe, values)

    def run(self) -> str:
        """Returns the report's text. What is done is skipped, so the same call continues a stopped comparison."""
        runs = self.runs()
        shared = load_settings(self.recipe, {k: v for k, v in self.overrides.items() if not k.startswith("method.")})
        protocol = Protocol.of(shared)
        own_set = [shared.eval.dataset] if shared.eval.dataset != Eval().dataset else None
        benchmarks = load_benchmarks(self.benchmarks or own_set or PAPER_BENCHMARKS, protocol)

        from openrlhf_lapo.cluster import connect, keeping_workers
        from openrlhf_lapo.evaluation.report import write_comparison
        from openrlhf_lapo.evaluation.runner import Evaluation
        from openrlhf_lapo.training.checks import Checks
        from openrlhf_lapo.training.loop import train

        for entry, settings in zip(self.entries, runs, strict=False):
            if not entry.follows:
                Checks(settings).require_all()
        place = shared.device, shared.sampler, shared.ranks, shared.vllm, shared.length_limit
        evaluation = Evaluation(benchmarks, protocol, self.samples, self.max_problems, *place)
        with connect(cpus=shared.ranks or 1, gpus=0 if shared.device == "cpu" else None), keeping_workers():
            evaluation.run(shared.actor.model_name_or_path, self.folder / _BASE)
            for number, settings in enumerate(runs, start=1):
                logger.info("Run %d of %d", number, len(runs))
                train(settings)
                if not self.keep_checkpoints:
                    shutil.rmtree(Path(settings.run_dir, "checkpoints"), ignore_errors=True)
                evaluation.run(settings.run_dir, Path(settings.run_dir, EVAL_FOLDER))
        Plan(self.recipe, _BASE, shared.length_limit, shared.reward.compliance, list(self.entries)).write(self.folder)
        return write_comparison(self.folder)


def _applies(key: str, entry: Entry) -> bool:
    return not key.startswith("method.") or key.split(".")[1] in method_type(entry.method).model_fields
