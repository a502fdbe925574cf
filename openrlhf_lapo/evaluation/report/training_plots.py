"""Plots of training and of budgets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from openrlhf_lapo.evaluation.paper import method_title
from openrlhf_lapo.evaluation.report.charts import GREY, Plot, colour, finish, panels, say
from openrlhf_lapo.evaluation.report.comparison import Comparison
from openrlhf_lapo.evaluation.report.runs import Training
from openrlhf_lapo.evaluation.report.text import one_line
from openrlhf_lapo.evaluation.summary import outcomes_in

_MOST_POINTS = 600
# L1 and HAPO keep lengths in the same table, but those are not LAPO's budgets.
_WITH_BUDGETS = ("lapo_d", "lapo_i")
_CURVES = {
    "accuracy": ("Training accuracy (%)", 100),
    "length/mean": ("Training length (tokens)", 1),
    "eval/pass1": ("Validation pass@1 (%)", 1),
    "eval/tokens": ("Validation length (tokens)", 1),
}
Pairs = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class _Stage:
    training: Training
    label: str
    ink: str


def _stages(comparison: Comparison) -> list[_Stage]:
    """Each training run once, with the first stages that the report has no row for."""
    stages: dict[Training, _Stage] = {}
    for at, row in enumerate(comparison.rows):
        if (training := row.run.training) and training.metrics:
            stages.setdefault(training, _Stage(training, row.label, colour(at)))
    for parent in [training.parent for training in stages]:
        if parent and parent.metrics:
            label = one_line(f"{method_title(parent.method)} ({parent.path.name})")
            stages.setdefault(parent, _Stage(parent, label, GREY))
    return list(stages.values())


def moving_average(values: np.ndarray) -> np.ndarray:
    """Over about a tenth of the steps."""
    window = np.ones(2 * (len(values) // 20) + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def _draw_curve(axes: Axes, stages: Sequence[_Stage], key: str, scale: float = 1) -> None:
    for stage in stages:
        if not (lines := [line for line in stage.training.metrics if key in line]):
            continue
        steps = np.array([line["step"] for line in lines]) + stage.training.earlier_steps
        values = scale * np.array([line[key] for line in lines])
        if key.startswith("eval/") or len(values) < 20:
            axes.plot(steps, values, "o-", color=stage.ink, markersize=3.5, label=stage.label)
        elif key.startswith("budget/"):
            axes.plot(steps, values, color=stage.ink, label=stage.label)
        else:
            axes.plot(steps, values, color=stage.ink, alpha=0.25, linewidth=0.8)
            axes.plot(steps, moving_average(values), color=stage.ink, label=stage.label)
    for boundary in {stage.training.earlier_steps for stage in stages} - {0}:
        axes.axvline(boundary + 0.5, color=GREY, linestyle=":", linewidth=1)
    axes.set_xlabel("Rollout step")


def _logged(stages: Sequence[_Stage], key: str) -> bool:
    return any(key in line for stage in stages for line in stage.training.metrics)


def training_curves(comparison: Comparison) -> Plot:
    title, stages = "Training curves", _stages(comparison)
    if not (keys := [key for key in _CURVES if _logged(stages, key)]):
        return Plot(title, "None of these evaluations lies in a training run's folder.")
    figure, axes = panels(2, (len(keys) + 1) // 2, height=3.1)
    for panel, key in zip(axes, keys, strict=False):
        panel.set_title(_CURVES[key][0])
        _draw_curve(panel, stages, key, _CURVES[key][1])
    for panel in axes[len(keys) :]:
        panel.set_axis_off()
    caption = (
        "Stage 2 continues from stage 1 at the dotted line. Training curves are under training's prompt, cap and "
        "temperature; over a pale line of single steps lies its moving average."
    )
    return finish(figure, title, caption)


def budget_movement(comparison: Comparison) -> Plot:
    title = "How budgets moved"
    stages = [stage for stage in _stages(comparison) if stage.training.method in _WITH_BUDGETS]
    if not _logged(stages, "budget/mean"):
        return Plot(title, "None of these runs kept LAPO's budgets.")
    figure, (course, ends) = panels(2, height=3.8)
    course.set(title="Mean budget of solved problems", ylabel="Tokens")
    _draw_curve(course, stages, "budget/mean")
    moves = [(stage.label, stage.ink, _moves(stage.training)) for stage in stages if stage.training.method == "lapo_i"]
    ends.set(title="Each problem's budget in stage 2", xlabel="At the start (tokens)", ylabel="At the end (tokens)")
    _draw_pairs(ends, moves, "No stage 2 with saved groups and budgets.")
    caption = (
        "Stage 1 sets a problem's budget from its latest correct lengths; stage 2 only lowers it. The mean also rises "
        "as harder problems get solved. On the right, points below the diagonal shrank, and lines follow the mean."
    )
    return finish(figure, title, caption)


def _moves(training: Training) -> Pairs:
    final = training.budgets().budgets
    return [
        (group["budget"]["n"], final[group["id"]].n)
        for group in training.groups(episode=1)
        if group.get("budget", {}).get("solved") and group["id"] in final
    ]


def declared_against_actual(comparison: Comparison) -> Plot:
    title = "Declared against actual length"
    own = []
    for at, row in enumerate(comparison.rows):
        outcomes = outcomes_in(row.run.outcomes.values())
        # One wild figure would flatten the plot.
        limit = 2 * row.run.record["protocol"]["max_new_tokens"]
        pairs = [(min(one.declared, limit), one.tokens) for one in outcomes if one.declared is not None]
        own.append((row.label, colour(at), pairs))
    given = [(stage.label, stage.ink, _prompted(stage.training)) for stage in _stages(comparison)]
    if not any(pairs for *_, pairs in own + given):
        return Plot(title, "No response declared a budget of its own, and no run has saved groups that were given one.")
    figure, (prompt, response) = panels(2, height=3.8)
    prompt.set_title("Declared in the prompt: last episode of training")
    response.set_title("Declared by the model itself: evaluation")
    for panel in (prompt, response):
        panel.set(xlabel="Declared budget (tokens)", ylabel="Actual length (tokens)")
    _draw_pairs(prompt, given, "No saved groups with a budget in the prompt.")
    _draw_pairs(response, own, "No response declared a budget of its own.")
    caption = (
        "A response on the diagonal met its budget. Lines follow the mean of all responses, right or wrong, and "
        "points are a sample of them. Problems that training had not solved are left out on the left."
    )
    return finish(figure, title, caption)


def _prompted(training: Training) -> Pairs:
    if training.method != "lapo_i" or training.settings["method.guidance"] == "implicit":
        return []
    return [
        (group["budget"]["n"], length)
        for group in training.groups(episode=training.metrics[-1]["episode"])
        if group.get("budget", {}).get("solved")
        for length in group["lengths"]
    ]


def _draw_pairs(axes: Axes, series: Sequence[tuple[str, str, Pairs]], if_none: str) -> None:
    if not (series := [one for one in series if one[2]]):
        say(axes, if_none)
        return
    for label, ink, pairs in series:
        points = np.random.default_rng(0).permutation(np.array(pairs, dtype=float))
        axes.plot(*points[:_MOST_POINTS].T, ".", color=ink, alpha=0.3, markersize=5, markeredgewidth=0)
        bins = np.array_split(points[points[:, 0].argsort(kind="stable")], min(10, 1 + len(points) // 20))
        axes.plot(*np.transpose([part.mean(axis=0) for part in bins]), "o-", color=ink, markersize=3.5, label=label)
    axes.axline((0, 0), slope=1, color=GREY, linestyle="--", linewidth=1)
    axes.set(xlim=(0, None), ylim=(0, None))
