"""`lapo report`."""

import argparse
import logging
from pathlib import Path

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.comparison import PLAN_FILE
from openrlhf_lapo.evaluation.paper import TABLES
from openrlhf_lapo.evaluation.report import FILES, write_comparison, write_report

logger = logging.getLogger(__name__)

_OUTPUT = Path("runs/report")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=_path,
        metavar="RUN",
        help="an evaluated run or an evaluation's folder, baseline first; or one folder of `lapo compare`",
    )
    parser.add_argument(
        "--output",
        type=_path,
        metavar="DIR",
        help=f"where the files go (default: {_OUTPUT}, or the comparison's folder)",
    )
    parser.add_argument("--table", type=int, choices=TABLES, help="the LAPO paper's table (default: 1)")
    parser.add_argument(
        "--format",
        choices=["text", *(kind for kind in FILES if kind != "html")],
        default="text",
        help="what goes to standard output (default: %(default)s)",
    )


def _path(text: str) -> Path:
    return Path(text).expanduser()


def run(args: argparse.Namespace) -> None:
    if comparison := next((path for path in args.runs if (path / PLAN_FILE).is_file()), None):
        if len(args.runs) > 1 or args.table:
            raise InputError(f"{comparison} is a comparison of methods. Name it alone, and without --table.")
        output = args.output or comparison
        text = write_comparison(comparison, output)
    else:
        output = args.output or _OUTPUT
        text = write_report(args.runs, output, table=args.table or 1)
    logger.info(f"The page with the plots is {output / FILES['html']}")
    print(text if args.format == "text" else (output / FILES[args.format]).read_text(encoding="utf-8"), end="")
