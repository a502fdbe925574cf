"""The report as one HTML page that needs no script and no network."""

from collections.abc import Iterator, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from openrlhf_lapo.evaluation.report import charts, score_plots, training_plots
from openrlhf_lapo.evaluation.report.comparison import Comparison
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


def as_html(comparison: Comparison, tables: Sequence[Table], verdict: Verdict) -> str:
    with charts.style():
        plots = [draw(comparison) for draw in _PLOTS]
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html.j2").render(
        comparison=comparison, tables=tables, verdict=verdict, plots=plots, examples=list(_examples(comparison))
    )
    return printable(page)


def _examples(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for name, key in dict.fromkeys(key for row in comparison.rows for key in row.run.examples):
        rows = [(at, row) for at, row in enumerate(comparison.rows) if (name, key) in row.run.examples]
        answers = [
            {
                "label": row.label,
                "colour": charts.colour(at),
                "scored": row.run.examples[name, key],
                "parts": _abridged(row.run.examples[name, key].response),
                "group": row.run.outcomes[name][key],
            }
            for at, row in rows
        ]
        yield {"benchmark": column_title(name), "item": rows[0][1].run.items[name][key], "answers": answers}


def _abridged(text: str) -> tuple[str, int, str]:
    """The start, how many characters are left out, and the end, where the answer is."""
    half, excess = _MOST_CHARACTERS // 2, len(text) - _MOST_CHARACTERS
    return (text[:half], excess, text[-half:]) if excess > 0 else (text, 0, "")
