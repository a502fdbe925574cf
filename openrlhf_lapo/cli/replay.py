"""`lapo replay`."""

import argparse
import json

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.methods import METHODS, make_method
from openrlhf_lapo.methods.records import budget_record, read_groups
from openrlhf_lapo.recipes import parse_overrides
from openrlhf_lapo.settings import Rollout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Change a method's constants as in training, for example --method.alpha 0.5."
    parser.add_argument("file", metavar="FILE", help="saved groups, one JSON line each; - for standard input")
    parser.add_argument("--method", "--method.name", required=True, metavar="NAME", help=", ".join(METHODS))
    parser.add_argument(
        "--rollout.max_new_tokens",
        dest="cap",
        type=int,
        default=Rollout().max_new_tokens,
        help="the budget of an unsolved problem (default: %(default)s)",
    )
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    overrides = parse_overrides(args.overrides)
    if foreign := [key for key in overrides if not key.startswith("method.")]:
        raise InputError(f"there is no setting --{foreign[0]} here. A method's constants start with --method.")
    constants = {key.removeprefix("method."): value for key, value in overrides.items()}
    method = make_method({"name": args.method, **constants})
    groups = read_groups(args.file, method)
    for group, outcome in zip(groups, method.apply(groups, args.cap), strict=True):
        line = {"id": group.id, "advantages": outcome.advantages.tolist()}
        if outcome.budget:
            line["budget"] = budget_record(outcome.budget, with_lengths=False)
        print(json.dumps(line))
