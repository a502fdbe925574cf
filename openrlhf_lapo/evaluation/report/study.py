"""Reads a comparison of methods: each entry's figures, seed by seed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation import statistics
from openrlhf_lapo.evaluation.comparison import PLAN_FILE, Entry, Plan
from openrlhf_lapo.evaluation.paper import EXTENSION, method_title
from openrlhf_lapo.evaluation.protocol import Protocol
from openrlhf_lapo.evaluation.report.runs import Run, Training, read_runs
from openrlhf_lapo.evaluation.report.text import one_line
from openrlhf_lapo.evaluation.results import EvalFolder
from openrlhf_lapo.evaluation.statistics import Interval
from openrlhf_lapo.evaluation.summary import (
    AVERAGE,
    Outcome,
    Problems,
    against_limit,
    channel_means,
    declared_correlation,
    mean_of,
)
from openrlhf_lapo.files import read_versioned
from openrlhf_lapo.methods.compliance import HOLD, WINDOW, steps_to_compliance
from openrlhf_lapo.run_folder import VERSION, RunFolder

CHANNEL = "channel/"
_AGAIN = "Run the same `lapo compare` again to finish it."


@dataclass(frozen=True)
class Spread:
    """A figure of each seed. If any seed lacks it there is no mean, since that of the others could flatter."""

    by_seed: list[float | None]
    mean: float | None
    interval: Interval | None

    @classmethod
    def of(cls, values: Sequence[float | None], least_variance: float = 0) -> "Spread":
        known = [value for value in values if value is not None]
        if len(known) < len(values):
            return cls(list(values), None, None)
        found = statistics.over_seeds(known)
        found = replace(found, variance=max(found.variance, least_variance / len(known)))
        # Without the last bits and the sign of zero, which would print as -0.0.
        return cls(list(values), round(found.value, 8) + 0.0, statistics.gap_interval(found, rate=False))


@dataclass(frozen=True)
class Compliance:
    steps: Spread
    """None for a seed that did not get there."""
    horizons: list[int]
    """For each seed, the first step that its run was too short to confirm."""

    @property
    def reached(self) -> int:
        return sum(step is not None for step in self.steps.by_seed)

    def capped(self, horizon: int | None = None) -> list[float]:
        """Each seed's step, or the horizon if that comes first. The true step is no lower."""
        ends = [horizon or own for own in self.horizons]
        return [min(step or end, end) for step, end in zip(self.steps.by_seed, ends, strict=True)]


@dataclass(frozen=True, eq=False)
class Result:
    """The base model, or an entry with a run for each seed."""

    label: str
    runs: list[Run]
    figures: dict[str, dict[str, Spread]]
    """By benchmark or AVERAGE, and by key. Rates are in percent."""
    entry: Entry | None = None
    trainings: list[Training] = field(default_factory=list)
    steps: Spread | None = None
    """With those of the entries that it follows."""
    compliance: Compliance | None = None

    def __getitem__(self, key: str) -> Spread:
        return self.figures[AVERAGE][key]


@dataclass(frozen=True)
class Study:
    plan: Plan
    seeds: list[int]
    base: Result
    entries: list[Result]

    @property
    def results(self) -> list[Result]:
        return [self.base, *self.entries]

    def of(self, *methods: str) -> list[Result]:
        return [result for result in self.entries if result.entry and result.entry.method in methods]


def read_study(folder: Path) -> Study:
    plan = Plan.read(folder)
    seeds = sorted(plan.entries[0].runs) if plan.entries else []
    if not seeds or any(sorted(entry.runs) != seeds for entry in plan.entries):
        raise InputError(f"{folder / PLAN_FILE} does not give all its entries the same seeds. {_AGAIN}")
    paths = {entry.label: [folder / entry.runs[seed] for seed in seeds] for entry in plan.entries}
    trainings = {label: [_finished_training(path) for path in some] for label, some in paths.items()}
    evaluations = {path: _evaluation(path) for some in ([folder / plan.base], *paths.values()) for path in some}
    found = {run.folder.path.resolve(): run for run in read_runs(list(evaluations))}
    runs = {path: found[evaluation.path.resolve()] for path, evaluation in evaluations.items()}
    base = runs[folder / plan.base]
    for run in runs.values():
        _check_alike(run, base)

    entries = []
    for entry in plan.entries:
        own, evaluated = trainings[entry.label], [runs[path] for path in paths[entry.label]]
        stages = [trainings[label] for label in _lineage(entry, plan, folder)]
        steps = Spread.of([sum(len(training.metrics) for training in seed) for seed in zip(*stages, strict=True)])
        figures, compliance = _figures(evaluated, plan.length_limit), _compliance(own, plan.compliance)
        entries.append(Result(_label(entry, own[0]), evaluated, figures, entry, own, steps, compliance))
    return Study(plan, seeds, Result(method_title("base"), [base], _figures([base], plan.length_limit)), entries)


def _finished_training(path: Path) -> Training:
    if not (config := RunFolder(path).config_file).is_file():
        raise InputError(f"{path} has not been trained. {_AGAIN}")
    training = Training(path, read_versioned(config, VERSION))
    if len(training.metrics) < training.config["steps"]:
        raise InputError(f"{path} has logged {len(training.metrics)} of {training.config['steps']} steps. {_AGAIN}")
    return training


def _evaluation(path: Path) -> EvalFolder:
    try:
        return EvalFolder.find(path)
    except InputError:
        raise InputError(f"{path} has not been evaluated. {_AGAIN}") from None


def _check_alike(run: Run, base: Run) -> None:
    def terms(one: Run) -> dict[str, Any]:
        keys = ("fingerprint", "problems", "samples_per_problem")
        benchmarks = {name: [entry[key] for key in keys] for name, entry in one.record["benchmarks"].items()}
        return Protocol().model_dump() | one.record["protocol"] | {"benchmarks or sample counts": benchmarks}

    ours, theirs = terms(run), terms(base)
    if differing := [key for key in ours if ours[key] != theirs.get(key)]:
        raise InputError(
            f"{run.folder.path} and {base.folder.path} differ in {', '.join(differing)}. Evaluate all models alike."
        )


def _lineage(entry: Entry, plan: Plan, folder: Path) -> list[str]:
    """The entry's label, then those of the entries before it."""
    follows, labels = {one.label: one.follows for one in plan.entries}, [entry.label]
    while (earlier := follows[labels[-1]]) is not None:
        if earlier in labels or earlier not in follows:
            raise InputError(f"{folder / PLAN_FILE}: {labels[-1]!r} cannot follow {earlier!r}. {_AGAIN}")
        labels.append(earlier)
    return labels


def _label(entry: Entry, training: Training) -> str:
    label = entry.label
    if f"{label}:".startswith(f"{entry.method}:"):
        label = ", ".join(filter(None, [method_title(entry.method), label[len(entry.method) + 1 :]]))
    return one_line(f"{label} ({EXTENSION})" if training.self_declares else label)


def _figures(runs: Sequence[Run], limit: int) -> dict[str, dict[str, Spread]]:
    names = list(runs[0].record["benchmarks"])
    columns = ({name: [name] for name in names} if len(names) > 1 else {}) | {AVERAGE: names}
    figures = {}
    for column, members in columns.items():
        seeds = [_measure([run.outcomes[name] for name in members], limit) for run in runs]
        keys = dict.fromkeys(key for seed in seeds for key in seed)
        figures[column] = {key: Spread.of([seed.get(key) for seed in seeds]) for key in keys}
    return figures


def _measure(benchmarks: Sequence[Problems], limit: int) -> dict[str, float | None]:
    values: dict[str, Callable[[Outcome], float]] = {
        "pass1": lambda one: 100 * one.correct,
        "tokens": lambda one: one.tokens,
        "declared": lambda one: 100 * (one.declared is not None),
    }
    return {
        **{key: mean_of(benchmarks, value) for key, value in values.items()},
        **against_limit(benchmarks, limit),
        "declared_correlation": declared_correlation(benchmarks),
        **{CHANNEL + name: mean for name, mean in channel_means(benchmarks).items()},
    }


def _compliance(trainings: Sequence[Training], threshold: float) -> Compliance | None:
    """None where the runs cannot show it: they are too short, or did not log the rate."""
    logs = [training.metrics for training in trainings]
    if any(len(lines) < WINDOW + HOLD or any("exceed" not in line for line in lines) for lines in logs):
        return None
    steps = [steps_to_compliance([1 - line["exceed"] for line in lines], threshold) for lines in logs]
    return Compliance(Spread.of(steps), [len(lines) - HOLD + 1 for lines in logs])
