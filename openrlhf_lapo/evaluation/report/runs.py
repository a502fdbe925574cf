"""Reads what a report needs of each evaluation and of the training behind it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.report.text import one_line
from openrlhf_lapo.evaluation.results import EvalFolder, Scored
from openrlhf_lapo.evaluation.summary import AVERAGE, Problems, tally
from openrlhf_lapo.files import read_json_lines, read_versioned
from openrlhf_lapo.methods.records import BUDGETS_FILE, BudgetTable
from openrlhf_lapo.problems.benchmarks import Item
from openrlhf_lapo.problems.prompts import LengthRequest
from openrlhf_lapo.run_folder import VERSION, RunFolder
from openrlhf_lapo.schema import flatten

CHANNEL_SETTING = "reward.channels."
_EXAMPLES = 8
_PLACES = {
    "question": "in the question",
    "system": "in the system prompt",
    "think": "in the think block",
    "before_think": "before the think block",
}
Key = tuple[str, str]
"""A benchmark and a problem's id."""


@dataclass(eq=False)
class Training:
    path: Path
    config: dict[str, Any]
    parent: "Training | None" = None
    """The run whose model this one started from, where it can be found."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(self.config["settings"])

    @property
    def method(self) -> str:
        return self.settings["method.name"]

    @property
    def start(self) -> str:
        return self.settings["actor.model_name_or_path"]

    @property
    def self_declares(self) -> bool:
        return bool(self.settings.get("method.self_declare"))

    @property
    def earlier_steps(self) -> int:
        return self.parent.earlier_steps + len(self.parent.metrics) if self.parent else 0

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        try:
            return RunFolder(self.path).metrics()
        except ValueError:
            raise InputError(f"{self.path / 'metrics.jsonl'} is damaged. Restore it from a copy.") from None

    def groups(self, episode: int) -> Iterator[dict[str, Any]]:
        """Those still on disk: they are large, and a copy of a run may leave them out."""
        for line in self.metrics:
            path = self.path / "groups" / f"step_{line['step']:06d}.jsonl"
            if line.get("episode") == episode and path.exists():
                yield from (group for _, group in read_json_lines(path))

    def budgets(self) -> BudgetTable:
        path = self.path / BUDGETS_FILE
        return BudgetTable.read(path) if path.exists() else BudgetTable()


@dataclass(eq=False)
class Run:
    """One evaluated model."""

    folder: EvalFolder
    record: dict[str, Any]
    items: dict[str, dict[str, Item]]
    """By benchmark and id."""
    training: Training | None = None
    outcomes: dict[str, Problems] = field(default_factory=dict)
    examples: dict[Key, Scored] = field(default_factory=dict)

    @property
    def model(self) -> dict[str, Any]:
        return self.record["model"]

    @property
    def own_prompt(self) -> str | None:
        """The sentence that an L1 or ThinkPrune model is evaluated with, and where it stands."""
        if not (prompt := self.model.get("prompt")):
            return None
        sentence = LengthRequest(**prompt).declaration()
        return one_line(f'"{sentence.text}" {_PLACES[sentence.place]}')


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Reads each response once, and keeps the text of a few."""
    folders = {folder.path.resolve(): folder for folder in map(EvalFolder.find, paths)}
    if not folders:
        raise InputError("there is nothing to report. Name at least one evaluated run.")
    runs = [_open(folder) for folder in folders.values()]
    _attach_training(runs)
    chosen = _choose_examples(runs)
    for run in runs:
        run.outcomes = tally(_keeping_examples(run, set(chosen)))
        run.examples = {key: run.examples[key] for key in chosen if key in run.examples}
    return runs


def shared_problems(runs: Sequence[Run], benchmark: str) -> list[str]:
    """The ids that stand for the same question in every run."""
    first, *others = (run.items.get(benchmark, {}) for run in runs)
    return [
        key
        for key in sorted(first)
        if all(key in items and items[key].question == first[key].question for items in others)
    ]


def _open(folder: EvalFolder) -> Run:
    record = folder.record
    if AVERAGE in record["benchmarks"]:
        raise InputError(
            f"{folder.path} has a benchmark named like the {AVERAGE} column. Rename its file and evaluate it."
        )
    return Run(folder, record, {name: {item.id: item for item in folder.items(name)} for name in record["benchmarks"]})


def _keeping_examples(run: Run, chosen: set[Key]) -> Iterator[Scored]:
    for scored in run.folder.complete():
        if scored.sample == 0 and (scored.benchmark, scored.id) in chosen:
            run.examples[scored.benchmark, scored.id] = scored
        yield scored


def _choose_examples(runs: Sequence[Run]) -> list[Key]:
    """Spread over benchmarks and levels, and chosen before any response is read, so that none is picked to flatter."""
    names = dict.fromkeys(name for run in runs for name in run.items)
    chosen: list[Key] = []
    for name in names:
        holders = [run for run in runs if name in run.items]
        items = holders[0].items[name]
        keys = sorted(shared_problems(holders, name), key=lambda key: -(items[key].level or 0))
        count = min(len(keys), max(1, _EXAMPLES // len(names)))
        chosen += [(name, keys[(2 * at + 1) * len(keys) // (2 * count)]) for at in range(count)]
    return chosen


def _attach_training(runs: Sequence[Run]) -> None:
    found: dict[Path, Training] = {}

    def training_in(path: Path) -> Training | None:
        folder = RunFolder(path)
        if folder.path not in found and folder.config_file.is_file() and (folder.path / "metrics.jsonl").is_file():
            found[folder.path] = Training(folder.path, read_versioned(folder.config_file, VERSION))
        return found.get(folder.path)

    for run in runs:
        training = training_in(path) if (path := run.folder.run) else None
        # Another model's evaluation may have been saved inside a run.
        run.training = training if training and training.method == run.model["method"] else None

    by_fingerprint = {run.model["fingerprint"]: run.training for run in runs if run.training}
    for child in list(found.values()):
        start = Path(child.start).expanduser()
        named = start.parents[1] if start.parent.name == "checkpoints" else start
        named = named.parent if named.name == "model" else named
        # The recorded path is relative to where training began, and runs are often moved together.
        parent = (
            by_fingerprint.get(child.config["fingerprints"]["model"])
            or training_in(child.path / os.path.relpath(named, child.settings["run_dir"]))
            or training_in(named)
        )
        if parent and parent is not child and parent.parent is not child:
            child.parent = parent
