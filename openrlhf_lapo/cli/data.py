"""`lapo data`: builds the training mix, or says what a problem file holds."""

import argparse
import sys
import textwrap
from pathlib import Path
from typing import get_args

from openrlhf_lapo.problems.catalog import CATALOG
from openrlhf_lapo.problems.mix import DEEPSCALER_COUNT, DEFAULT_MIX, MATH_COUNT, prepare_mix, record_path
from openrlhf_lapo.problems.problem import Answers, as_json_lines, fingerprint
from openrlhf_lapo.problems.reading import load_problems
from openrlhf_lapo.problems.sources import DATA_DIR_VARIABLE

_EXAMPLES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    summary = "build LAPO's mix of DeepScaleR and MATH, without duplicates or benchmark problems"
    prepare = actions.add_parser("prepare", help=summary, description=summary, allow_abbrev=False)
    prepare.add_argument(
        "--from",
        dest="source_dir",
        type=Path,
        metavar="DIR",
        help=f"folder with files named {', '.join(CATALOG)} (default: ${DATA_DIR_VARIABLE}, else the hub)",
    )
    prepare.add_argument("--output", type=Path, default=DEFAULT_MIX, metavar="FILE", help="default: %(default)s")
    for option, default in (("--seed", 0), ("--deepscaler_count", DEEPSCALER_COUNT), ("--math_count", MATH_COUNT)):
        prepare.add_argument(option, type=int, default=default, metavar="N", help="default: %(default)s")

    summary = "read problems as training would, and say what was found"
    check = actions.add_parser("check", help=summary, description=summary, allow_abbrev=False)
    check.add_argument("source", metavar="FILE", help=f"a file, a folder, a hub id or one of {', '.join(CATALOG)}")
    check.add_argument("--json", action="store_true", help="print each problem as a JSON line")
    check.add_argument("--input_key", metavar="COLUMN", help="the question's column (default: found by its name)")
    check.add_argument("--label_key", metavar="COLUMN", help="the answer's column (default: found by its name)")
    check.add_argument(
        "--answers",
        choices=get_args(Answers),
        default="math",
        help="text keeps answers as written, as for tool calls; optional takes any value or none (default: math)",
    )
    check.add_argument("--split", help="default: the only split, else train")
    check.add_argument("--config", help="the config of a hub data set")


def run(args: argparse.Namespace) -> None:
    if args.action == "prepare":
        _prepare(args)
    else:
        _check(args)


def _prepare(args: argparse.Namespace) -> None:
    record = prepare_mix(
        args.output,
        source_dir=args.source_dir,
        seed=args.seed,
        deepscaler_count=args.deepscaler_count,
        math_count=args.math_count,
    )
    print(f"{args.output}: {record.problems:,} problems, seed {record.seed}, fingerprint {record.fingerprint}")
    for name, draw in record.training_sets.items():
        left_out = ", ".join(f"{reason.replace('_', ' ')} {count:,}" for reason, count in draw.left_out.items())
        print(f"{name}: {draw.rows:,} rows, {draw.eligible:,} eligible, {draw.drawn:,} drawn")
        print(f"  left out: {left_out or 'none'}")
        print(f"  duplicates passed over in the draw: {draw.duplicates_passed_over:,}")
    print(f"checked against: {', '.join(record.benchmarks)}")
    print(f"record: {record_path(args.output)}")


def _check(args: argparse.Namespace) -> None:
    problems = load_problems(
        args.source,
        split=args.split,
        config=args.config,
        question_key=args.input_key,
        answer_key=args.label_key,
        answers=args.answers,
    )
    if args.json:
        sys.stdout.write(as_json_lines(problems))
        return
    plural = "s" if len(problems) > 1 else ""
    print(f"{args.source}: {len(problems):,} problem{plural}, fingerprint {fingerprint(problems)}")
    for problem in problems[:_EXAMPLES]:
        print(f"\nid:       {problem.id}")
        print(f"question: {_one_line(problem.question)}")
        print(f"answer:   {_one_line(problem.answer)}")


def _one_line(text: str) -> str:
    return "".join(textwrap.wrap(" ".join(text.split()), width=100, max_lines=1, placeholder=" ..."))
