"""`lapo report`: evaluated models beside each other and beside the paper's tables, and comparisons of methods."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.paper import TABLES, paper_table
from openrlhf_lapo.evaluation.report import formats
from openrlhf_lapo.evaluation.report.claims import check_claims, sum_up
from openrlhf_lapo.evaluation.report.comparison import compare
from openrlhf_lapo.evaluation.report.runs import read_runs
from openrlhf_lapo.evaluation.report.study import read_study
from openrlhf_lapo.evaluation.report.study_tables import lay_out_study
from openrlhf_lapo.evaluation.report.tables import Table, lay_out
from openrlhf_lapo.evaluation.report.verdict import Verdict, judge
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
        "csv": formats.as_csv(comparison),
        "json": formats.as_json(comparison, verdict),
    }
    return _write(folder, texts, tables, verdict)


def write_comparison(folder: Path, output: Path | None = None) -> str:
    """Reports on the comparison in `folder`: writes FILES there or into `output`, and returns text for a terminal."""
    from openrlhf_lapo.evaluation.report.page import study_as_html

    study = read_study(folder)
    claims = check_claims(study)
    tables, verdict = lay_out_study(study, claims), sum_up(study, claims)
    texts = {
        "html": study_as_html(study, tables, verdict),
        "csv": formats.study_as_csv(study),
        "json": formats.study_as_json(study, claims, verdict),
    }
    return _write(output or folder, texts, tables, verdict)


def _write(folder: Path, texts: Mapping[str, str], tables: Sequence[Table], verdict: Verdict) -> str:
    texts = {**texts, "markdown": formats.as_markdown(tables, verdict), "latex": formats.as_latex(tables, verdict)}
    try:
        for kind, text in texts.items():
            write_text(folder / FILES[kind], text)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Pass another --output.") from None
    return formats.as_text(tables, verdict)
