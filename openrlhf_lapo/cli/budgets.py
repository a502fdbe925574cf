"""`lapo budgets`."""

import argparse
import json
import logging
from pathlib import Path

from openrlhf_lapo.cli.quiet import libraries_on_stderr
from openrlhf_lapo.errors import InputError
from openrlhf_lapo.methods.records import BUDGETS_FILE, BudgetTable, budget_record, budget_summary
from openrlhf_lapo.models import MODEL_FOLDER
from openrlhf_lapo.recipes import load_settings, parse_overrides

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Measuring takes the settings of `lapo train`, for example --data.prompt_dataset FILE."
    parser.add_argument(
        "source",
        metavar="SOURCE",
        nargs="?",
        default="runs/lapo_stage1",
        help="a run, a checkpoint, a budgets file, a model folder or a hub id (default: %(default)s)",
    )
    parser.add_argument("--measure", action="store_true", help="sample the model, even if it came with budgets")
    parser.add_argument("--output", type=Path, help="where measured budgets go (default: runs/budgets/SOURCE.json)")
    parser.add_argument("--recipe", default="lapo_stage1", help="the settings to measure with (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print each budget as a JSON line")
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    source = Path(args.source)
    places = (source, source / BUDGETS_FILE, source / MODEL_FOLDER / BUDGETS_FILE)
    path = next((place for place in places if place.is_file()), None)
    if path is None or args.measure:
        path = _measure(args)
    elif args.overrides or args.output:
        raise InputError(f"{args.source} has budgets, in {path}. Add --measure to measure new ones.")
    table = BudgetTable.read(path)
    if args.json:
        for problem_id, budget in table.budgets.items():
            print(json.dumps({"id": problem_id, **budget_record(budget)}))
        return
    summary = budget_summary(table.budgets.values())
    print(f"{path}: {summary['problems']:,} problems, {summary['solved']:,} solved")
    if summary["solved"]:
        print(f"Budgets of solved problems, in tokens: mean {summary['mean']:.0f}, median {summary['median']:.0f}")


def _measure(args: argparse.Namespace) -> Path:
    settings = load_settings(args.recipe, parse_overrides(args.overrides) | {"actor.model_name_or_path": args.source})
    output = args.output or Path("runs/budgets", args.source.strip("./").replace("/", "--") + ".json")
    if output.exists():
        raise InputError(f"{output} exists, and a run may depend on it. Pass another --output.")
    with libraries_on_stderr():
        from openrlhf_lapo.training.measure import measure_budgets

        measure_budgets(settings).write(output)
    logger.info("Start stage 2 with --actor.model_name_or_path %s --budgets.path %s", args.source, output)
    return output
