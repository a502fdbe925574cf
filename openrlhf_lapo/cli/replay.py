"""`lapo replay`."""

import argparse
import json
import logging
from dataclasses import replace

import numpy as np

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.methods import METHODS, make_method
from openrlhf_lapo.methods.records import budget_record, read_groups
from openrlhf_lapo.recipes import parse_overrides
from openrlhf_lapo.schema import nest
from openrlhf_lapo.settings import Rollout

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Change a method's constants as in training, for example --method.alpha 0.5. "
        "With --method gr3 --method.calibrate, alpha is calibrated on all of FILE."
    )
    parser.add_argument("file", metavar="FILE", help="saved groups, one JSON line each; - for standard input")
    parser.add_argument("--method", "--method.name", required=True, metavar="NAME", help=", ".join(METHODS))
    parser.add_argument(
        "--rollout.max_new_tokens",
        dest="cap",
        type=int,
        default=Rollout().max_new_tokens,
        help="the generation cap, which is also an unsolved problem's budget (default: %(default)s)",
    )
    parser.add_argument("--filter_groups", action="store_true", help="leave groups of equal rewards out of the batch")
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    overrides = parse_overrides(args.overrides)
    if foreign := [key for key in overrides if not key.startswith("method.")]:
        raise InputError(f"there is no setting --{foreign[0]} here. A method's constants start with --method.")
    if args.cap < 1:
        raise InputError(f"--rollout.max_new_tokens is {args.cap}. Give 1 or more.")
    method = make_method(nest(overrides | {"method.name": args.method})["method"])
    groups = [
        replace(g, budget=g.budget or method.first_budget(g.id, args.cap)) for g in read_groups(args.file, method)
    ]
    method = method.fitted(groups)
    dropped = [args.filter_groups and method.is_tied(group, args.cap) for group in groups]
    batch = [group for group, out in zip(groups, dropped, strict=True) if not out]
    advantages = iter(method.advantages(batch, args.cap) if batch else [])
    for group, out in zip(groups, dropped, strict=True):
        line = {"id": group.id, "advantages": (np.zeros_like(group.lengths) if out else next(advantages)).tolist()}
        if budget := method.next_budget(group, args.cap):
            line["budget"] = budget_record(budget, with_lengths=False)
        print(json.dumps(line | {"filtered": True} if out else line))
    if batch and (metrics := method.diagnostics(batch)):
        logger.info("  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
