"""`lapo report`."""

import argparse
import logging
from pathlib import Path

from openrlhf_lapo.evaluation.paper import TABLES
from openrlhf_lapo.evaluation.report import FILES, write_report

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=_path, metavar="RUN", help="an evaluated run or an evaluation's folder; baseline first"
    )
    parser.add_argument(
        "--output", type=_path, default="runs/report", metavar="DIR", help="where the files go (default: %(default)s)"
    )
    parser.add_argument("--table", type=int, choices=TABLES, default=1, help="the paper's table (default: %(default)s)")
    parser.add_argument(
        "--format",
        choices=["text", *(kind for kind in FILES if kind != "html")],
        default="text",
        help="what goes to standard output (default: %(default)s)",
    )


def _path(text: str) -> Path:
    return Path(text).expanduser()


def run(args: argparse.Namespace) -> None:
    text = write_report(args.runs, args.output, table=args.table)
    logger.info(f"The page with the plots is {args.output / FILES['html']}")
    print(text if args.format == "text" else (args.output / FILES[args.format]).read_text(encoding="utf-8"), end="")
