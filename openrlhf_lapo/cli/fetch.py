"""`lapo fetch`."""

import argparse
from pathlib import Path

from openrlhf_lapo import offline
from openrlhf_lapo.cli.options import add_recipe
from openrlhf_lapo.cli.quiet import libraries_on_stderr
from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.protocol import PAPER_BENCHMARKS
from openrlhf_lapo.files import locked
from openrlhf_lapo.problems.benchmarks import NAMED
from openrlhf_lapo.recipes import load_settings, parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Give it the settings that you will give `lapo train`. Copy the folder to the cluster, and there run "
        "`source DIR/env.sh`. The path of that file is printed."
    )
    add_recipe(parser, default="lapo_stage1")
    add = parser.add_argument
    add("--to", type=Path, default=Path("offline"), metavar="DIR", help="default: %(default)s")
    more = ", ".join(name for name in NAMED if name not in PAPER_BENCHMARKS)
    add("--benchmarks", nargs="+", default=[], metavar="SET", help=f"besides the paper's four: {more}, or hub ids")
    add("--models", nargs="+", default=[], metavar="MODEL", help="hub ids of more models to train or evaluate")


def run(args: argparse.Namespace) -> None:
    settings, folder = load_settings(args.recipe, parse_overrides(args.overrides)), args.to.expanduser().resolve()
    with locked(folder):
        print(offline.write_environment(folder), flush=True)
        offline.download_into(folder)
        with libraries_on_stderr():
            failures = offline.fetch(settings, folder, [*PAPER_BENCHMARKS, *args.benchmarks], args.models)
    if failures:
        raise InputError(
            f"{len(failures)} of the downloads failed. The same command tries them again.\n  " + "\n  ".join(failures)
        )
