"""The report as one HTML page that needs no script and no network."""

from collections.abc import Iterator, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from openrlhf_lapo.evaluation.report import charts, score_plots, study_plots, training_plots
from openrlhf_lapo.evaluation.report.comparison import Comparison
from openrlhf_lapo.evaluation.report.runs import Run
from openrlhf_lapo.evaluation.report.study import Study
from openrlhf_lapo.evaluation.report.tables import Table
from openrlhf_lapo.evaluation.report.text import column_title, printable
from openrlhf_lapo.evaluation.report.verdict import Verdict

_MOST_CHARACTERS = 16_000
_PLOTS = (
    score_plots.accuracy_against_tokens,
    score_plots.accuracy_under_a_cap,
    score_plots.length_by_difficulty,
    training_plots.training_curves,
    training_plots.budget_movement,
    training_plots.declared_against_actual,
)
_STUDY_PLOTS = (study_plots.accuracy_against_tokens, study_plots.training_curves, study_plots.channel_curves)
Models = Sequence[tuple[str, Run]]
"""Each with its label."""


def as_html(comparison: Comparison, tables: Sequence[Table], verdict: Verdict) -> str:
    with charts.style():
        plots = [draw(comparison) for draw in _PLOTS]
    models = [(row.label, row.run) for row in comparison.rows]
    return _page(f"Table {comparison.table.number}", tables, verdict, plots, models)


def study_as_html(study: Study, tables: Sequence[Table], verdict: Verdict) -> str:
    with charts.style():
        plots = [draw(study) for draw in _STUDY_PLOTS]
    models = [
        (f"{result.label}, seed {study.seeds[0]}" if result.entry else result.label, result.runs[0])
        for result in study.results
    ]
    return _page("methods compared", tables, verdict, plots, models)


def _page(title: str, tables: Sequence[Table], verdict: Verdict, plots: Sequence[charts.Plot], models: Models) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html.j2").render(
        title=title, tables=tables, verdict=verdict, plots=plots, examples=list(_examples(models))
    )
    return printable(page)


def _examples(models: Models) -> Iterator[dict[str, Any]]:
    for name, key in dict.fromkeys(key for _, run in models for key in run.examples):
        rows = [(at, label, run) for at, (label, run) in enumerate(models) if (name, key) in run.examples]
        answers = [
            {
                "label": label,
                "colour": charts.colour(at),
                "scored": run.examples[name, key],
                "parts": _abridged(run.examples[name, key].response),
                "group": run.outcomes[name][key],
            }
            for at, label, run in rows
        ]
        yield {"benchmark": column_title(name), "item": rows[0][2].items[name][key], "answers": answers}


def _abridged(text: str) -> tuple[str, int, str]:
    """The start, how many characters are left out, and the end, where the answer is."""
    half, excess = _MOST_CHARACTERS // 2, len(text) - _MOST_CHARACTERS
    return (text[:half], excess, text[-half:]) if excess > 0 else (text, 0, "")
