"""Trains a list of methods over several seeds from one base model, evaluates them, and writes one report."""

import logging
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from openrlhf_lapo.config.recipes import constant_of, parse_overrides
from openrlhf_lapo.config.settings import Decoding, Eval, Settings
from openrlhf_lapo.evaluation.planning import BenchmarkLoader, as_validated
from openrlhf_lapo.evaluation.results import EVAL_FOLDER
from openrlhf_lapo.evaluation.runner import Evaluation
from openrlhf_lapo.methods import declaring_class, method_type
from openrlhf_lapo.problems.catalog import PAPER_BENCHMARKS
from openrlhf_lapo.reports.plan import Entry, Plan
from openrlhf_lapo.rewards.sources import without_secrets
from openrlhf_lapo.runs.chatter import LOG_FILE, chatter_to
from openrlhf_lapo.runs.folder import RunFolder
from openrlhf_lapo.runs.inheritance import resolve_settings
from openrlhf_lapo.runs.record import record_of_settings
from openrlhf_lapo.runtime.errors import InputError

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
        # A label is printed and stored, and an address in it may hold a key.
        label = _masked(label)
        runs = {seed: f"{_folder_name(label)}/seed_{seed}" for seed in seeds}
        if any(entry.runs == runs for entry in entries):
            raise InputError(f"{label} is in --methods twice, or after the stage that starts from it. List it once.")
        entries.append(Entry(label, name, changes, follows, runs))

    for label in labels:
        add(label)
    return entries


def swept(sweeps: Sequence[Sequence[str]]) -> list[str]:
    """A label for each value of each sweep. A sweep is `NAME:key`, perhaps with fixed settings first, then values."""
    labels = []
    for stem, *values in sweeps:
        key = stem.partition(":")[2].rpartition(",")[2]
        if not key or "=" in key or not values:
            raise InputError("--sweep takes NAME:KEY and then its values, as in --sweep additive:penalty 0.1 0.5 2.")
        labels += [f"{stem}={value}" for value in values]
    return labels


def _masked(label: str) -> str:
    return ",".join(map(without_secrets, label.split(",")))


def _folder_name(label: str) -> str:
    return re.sub(r"[^\w.=-]+", "+", label).strip(".+")


def move_folders_named_with_keys(folder: Path, labels: Sequence[str]) -> None:
    """Release 0.2.0 named an entry's folder after its whole label."""
    for label in labels:
        old, new = folder / _folder_name(label), folder / _folder_name(_masked(label))
        if old.is_dir() and not new.exists():
            old.rename(new)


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
    ask_the_hub: bool = True
    """Whether a base model on the hub is asked how it was trained. A dry run needs no network."""

    def runs(self) -> list[Settings]:
        """In the order of training: seed by seed, so that a comparison cut short still has every method."""
        for key, option in _SET_HERE.items():
            if key in self.overrides:
                raise InputError(f"a comparison takes no --{key}. Use {option}.")
        for key in self.overrides:
            self._require_one_meaning(key)
        runs: list[Settings] = []
        for seed in self.entries[0].runs:
            by_label: dict[str, Settings] = {}
            for entry in self.entries:
                by_label[entry.label] = self._settings(entry, seed, by_label.get(entry.follows or ""))
            runs += by_label.values()
        return runs

    def _require_one_meaning(self, key: str) -> None:
        constant = constant_of(key)
        if constant is None:
            return
        entries = [entry for entry in self.entries if _applies(key, entry)]
        if not entries:
            raise InputError(f"none of the methods has --{key}. `lapo train --help` lists their constants.")
        meanings = {declaring_class(method_type(entry.method), constant): entry.method for entry in entries}
        if len(meanings) > 1 and not any(self._began_before_inheritance(entry) for entry in entries):
            first, *_ = methods = list(meanings.values())
            raise InputError(
                f"--{key} means one thing in {' and another in '.join(methods)}. "
                f"Set it for each method by itself, as in {first}:{constant}=VALUE."
            )

    def _began_before_inheritance(self, entry: Entry) -> bool:
        """Such runs go on with the settings that their release gave them."""
        return any(RunFolder(self.folder / run).began_before_inheritance() for run in entry.runs.values())

    @cached_property
    def _shared(self) -> Settings:
        """What the entries have in common. The base model is evaluated in this way."""
        values = {key: value for key, value in self.overrides.items() if not constant_of(key)}
        return resolve_settings(self.recipe, values | {"run_dir": str(self.folder)}, ask_the_hub=self.ask_the_hub)

    def _settings(self, entry: Entry, seed: int, first_stage: Settings | None) -> Settings:
        values = {key: value for key, value in self.overrides.items() if _applies(key, entry)}
        is_old = self._began_before_inheritance(entry)
        earlier = None
        if first_stage:
            values["actor.model_name_or_path"] = first_stage.run_dir
            if not is_old:
                (first,) = (other for other in self.entries if other.label == entry.follows)
                values = {key: value for key, value in values.items() if key not in first.changes}
                earlier = record_of_settings(first_stage)
        values |= entry.changes
        values |= {"method.name": entry.method, "train.seed": seed, "run_dir": str(self.folder / entry.runs[seed])}
        values.setdefault("logger.wandb.run_name", entry.runs[seed])
        if is_old and first_stage:
            values["inherit"] = False
        settings = resolve_settings(self.recipe, values, ask_the_hub=self.ask_the_hub, earlier=earlier)
        if settings.length_limit != self._shared.length_limit and not is_old:
            # By default the limit follows the cap, but all entries have to be held to one limit.
            values["reward.length_limit"] = self._shared.length_limit
            settings = resolve_settings(self.recipe, values, ask_the_hub=self.ask_the_hub, earlier=earlier)
        return settings

    def _evaluation(self, settings: Settings, model: str, path: Path, loader: BenchmarkLoader) -> Evaluation:
        """With the run's own prompt, columns and reward. All else is the same for every model."""
        shared = self._shared
        own_set = shared.eval.datasets if shared.eval.dataset != Eval().dataset else None
        common = shared.eval.model_dump(include=set(Decoding.model_fields)) | {
            "benchmarks": self.benchmarks or own_set or PAPER_BENCHMARKS,
            "split": None if self.benchmarks else shared.eval.split,
            "samples": self.samples,
            "max_problems": self.max_problems,
            "length_limit": shared.length_limit,
            "dtype": shared.ds.param_dtype,
        }
        evaluated = as_validated(settings, common)
        return Evaluation(model, evaluated, loader.load(evaluated), path)

    def run(self) -> str:
        """Returns the report's text. What is done is skipped, so the same call continues a stopped comparison."""
        runs, shared, loader = self.runs(), self._shared, BenchmarkLoader()
        base = self._evaluation(shared, shared.actor.model_name_or_path, self.folder / _BASE, loader)
        evaluations = [self._evaluation(run, run.run_dir, Path(run.run_dir, EVAL_FOLDER), loader) for run in runs]

        from openrlhf_lapo.reports import write_comparison
        from openrlhf_lapo.runtime.cluster import connect, keeping_workers
        from openrlhf_lapo.training.checks import Checks
        from openrlhf_lapo.training.run import train

        for entry, settings in zip(self.entries, runs, strict=False):
            if not entry.follows:
                Checks(settings).require_all()
        self.folder.mkdir(parents=True, exist_ok=True)
        with (
            chatter_to(self.folder / LOG_FILE),
            connect(cpus=shared.ranks or 1, gpus=0 if shared.device == "cpu" else None),
            keeping_workers(),
        ):
            base.run()
            for number, (settings, evaluation) in enumerate(zip(runs, evaluations, strict=True), start=1):
                logger.info("Run %d of %d", number, len(runs))
                train(settings)
                if not self.keep_checkpoints:
                    shutil.rmtree(Path(settings.run_dir, "checkpoints"), ignore_errors=True)
                evaluation.run()
        Plan(self.recipe, _BASE, shared.length_limit, shared.reward.compliance, list(self.entries)).write(self.folder)
        return write_comparison(self.folder)


def _applies(key: str, entry: Entry) -> bool:
    return constant_of(key) in (None, *method_type(entry.method).model_fields)
