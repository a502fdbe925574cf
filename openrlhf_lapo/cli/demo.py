"""`lapo demo`."""

import argparse
from pathlib import Path

from openrlhf_lapo.cli.quiet import libraries_on_stderr, one_thread

_LABELS = {"base": "Base", "lapo_d": "LAPO-D", "lapo_i": "LAPO-I", "self_declared": "Extended"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run_dir", "--run-dir", type=Path, default=Path("runs/demo"), help="default: %(default)s")
    parser.add_argument("--seed", "--train.seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--device", choices=["auto", "cpu"], default="auto", help="auto uses a GPU if there is one")


def run(args: argparse.Namespace) -> None:
    one_thread()
    with libraries_on_stderr():
        from openrlhf_lapo.demo.pipeline import run_demo

        summaries = run_demo(args.run_dir, args.seed, args.device)
    results = {name: summary["benchmarks"]["demo"] for name, summary in summaries.items()}
    base = results["base"]
    print(f"Demo task, {base['samples']:,} samples on {base['problems']} held-out problems")
    print(f"{'Model':9}{'Accuracy':>9}{'Tokens':>8}{'Change':>8}")
    for name, scores in results.items():
        change = "" if scores is base else f"{scores['tokens'] / base['tokens'] - 1:+.0%}"
        print(f"{_LABELS[name]:9}{scores['pass1']:8.1f}%{scores['tokens']:8.1f}{change:>8}".rstrip())
    extended = results["self_declared"]
    print(
        f"Extended is LAPO-I with our self-declared budgets: {extended['declared']:.1f}% of its responses state one",
        end="",
    )
    correlation = extended["declared_correlation"]
    print("." if correlation is None else f",\nwhose rank correlation with their length is {correlation:.2f}.")
    print(f"Report: {args.run_dir / 'report.html'}")
