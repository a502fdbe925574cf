"""`lapo compare`."""

import argparse
import json
import logging
from pathlib import Path

from openrlhf_lapo.cli.options import add_recipe, positive
from openrlhf_lapo.cli.quiet import libraries_on_stderr, one_thread
from openrlhf_lapo.comparing import Comparison, parse_entries
from openrlhf_lapo.demo import setup
from openrlhf_lapo.methods import METHODS
from openrlhf_lapo.recipes import parse_overrides

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other settings, such as --data.prompt_dataset FILE, go to every run: see `lapo train --help`."
    add_recipe(parser, "demo, which builds the demo's task and base model; ")
    add = parser.add_argument
    add("--methods", nargs="+", metavar="NAME[:key=value,...]", help=f"default: all of {', '.join(METHODS)}")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    add("--run_dir", "--run-dir", type=Path, help="default: runs/compare_RECIPE")
    add("--benchmarks", nargs="+", metavar="SET", help="default: the recipe's own --eval.dataset, or LAPO's four")
    add("--samples", type=positive, help="for each problem; default: as in `lapo eval`")
    add("--max_problems", type=positive, help="evaluate on only each set's first problems")
    add("--keep_checkpoints", action="store_true", help="by default a finished run keeps only its final model")
    add("--dry-run", "--dry_run", action="store_true", help="print each run's settings as a JSON line and exit")


def run(args: argparse.Namespace) -> None:
    folder = (args.run_dir or Path(f"runs/compare_{Path(args.recipe).stem}")).expanduser()
    recipe, overrides, is_demo = args.recipe, parse_overrides(args.overrides), args.recipe == "demo"
    labels = args.methods or (setup.COMPARED if is_demo else list(METHODS))
    entries = parse_entries(labels, list(dict.fromkeys(args.seeds)))
    if is_demo:
        one_thread()
        recipe, entries = "demo_compare", [setup.scaled(entry) for entry in entries]
        overrides = setup.placement(folder, overrides.get("device", "auto")) | overrides
    sizes = args.benchmarks, args.samples, args.max_problems
    comparison = Comparison(recipe, overrides, entries, folder, *sizes, args.keep_checkpoints)
    runs = comparison.runs()
    if args.dry_run:
        print("\n".join(json.dumps(settings.model_dump(mode="json")) for settings in runs))
        return
    with libraries_on_stderr():
        if is_demo:
            setup.prepare(folder, seed=0)
        text = comparison.run()
    logger.info("The page with the plots is %s", folder / "report.html")
    print(text, end="")
