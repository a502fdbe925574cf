"""`lapo report`: evaluated models beside each other and beside the paper's tables."""

from collections.abc import Sequence
from pathlib import Path

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.paper import TABLES, paper_table
from openrlhf_lapo.evaluation.report import formats
from openrlhf_lapo.evaluation.report.comparison import compare
from openrlhf_lapo.evaluation.report.runs import read_runs
from openrlhf_lapo.evaluation.report.tables import lay_out
from openrlhf_lapo.evaluation.report.verdict import judge
from openrlhf_lapo.files import write_text

FILES = {
    "html": "report.html",
    "markdown": "report.md",
    "latex": "report.tex",
    "csv": "report.csv",
    "json": "report.json",
}


def write_report(runs: Sequence[Path], folder: Path, *, table: int = 1) -> str:
    """Writes FILES into `folder`, and returns the report for a terminal."""
    # Matplotlib takes a second to import, which `lapo report --help` need not wait for.
    from openrlhf_lapo.evaluation.report.page import as_html

    if table not in TABLES:
        raise InputError(f"the paper has no Table {table} of results. Choose one of {', '.join(map(str, TABLES))}.")
    comparison = compare(read_runs(runs), paper_table(table))
    tables, verdict = lay_out(comparison), judge(comparison)
    texts = {
        "html": as_html(comparison, tables, verdict),
        "markdown": formats.as_markdown(tables, verdict),
        "latex": formats.as_latex(tables, verdict),
        "csv": formats.as_csv(comparison),
        "json": formats.as_json(comparison, verdict),
    }
    try:
        for kind, text in texts.items():
            write_text(folder / FILES[kind], text)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Pass another --output.") from None
    return formats.as_text(tables, verdict)
