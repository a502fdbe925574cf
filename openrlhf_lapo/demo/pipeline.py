"""The demo from start to end. Each part is skipped if it is done, so a stopped demo continues."""

from pathlib import Path
from typing import Any

import torch

from openrlhf_lapo.cluster import connect
from openrlhf_lapo.demo.base_model import train_base_model
from openrlhf_lapo.demo.task import distinct_chains, write_chains
from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.planning import default_folder
from openrlhf_lapo.evaluation.protocol import Protocol
from openrlhf_lapo.evaluation.report import write_report
from openrlhf_lapo.evaluation.runner import Evaluation
from openrlhf_lapo.files import locked, read_versioned, write_json
from openrlhf_lapo.models import MODEL_FOLDER
from openrlhf_lapo.problems.benchmarks import load_benchmark
from openrlhf_lapo.recipes import load_settings
from openrlhf_lapo.run_folder import VERSION, RunFolder, staged
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.loop import train

TRAINING_PROBLEMS = 512
HELD_OUT_PROBLEMS = 500
MODELS = ("base", "lapo_d", "lapo_i")


def run_demo(folder: Path, seed: int, device: str) -> dict[str, dict[str, Any]]:
    """Returns the evaluation summary of each of MODELS."""
    training, held_out = folder / "train.jsonl", folder / "demo.jsonl"
    # Most CPUs have no fast bf16.
    dtype = "bf16" if device != "cpu" and torch.cuda.device_count() else "fp32"

    def stage(recipe: str, start: str, name: str) -> Settings:
        paths = {
            "run_dir": folder / name,
            "actor.model_name_or_path": folder / start,
            "data.prompt_dataset": training,
            "eval.dataset": held_out,
        }
        choices = {"train.seed": seed, "device": device, "ds.param_dtype": dtype, "eval.steps": 8}
        return load_settings(recipe, {key: str(path) for key, path in paths.items()} | choices)

    first, second = stage("demo_stage1", "base", "lapo_d"), stage("demo_stage2", "lapo_d", "lapo_i")
    with locked(folder):
        _claim(folder, seed)
        write_chains(training, distinct_chains(TRAINING_PROBLEMS, seed, held_out=False))
        write_chains(held_out, distinct_chains(HELD_OUT_PROBLEMS, seed, held_out=True))
        base, template = folder / "base" / MODEL_FOLDER, first.data.prompt_template
        if not base.exists():
            with staged(base) as partial:
                train_base_model(partial, template, first.rollout.max_new_tokens, seed)
        # The paper's temperature and top-p, no declaration, and more room than training had.
        cap, precision = first.eval.max_new_tokens, first.ds.param_dtype
        protocol = Protocol(max_new_tokens=cap, prompt_template=template, dtype=precision, seed=seed)
        evaluation = Evaluation([load_benchmark(str(held_out))], protocol, device=device, gpus=1, vllm=first.vllm)
        with connect(gpus=0 if device == "cpu" else None):
            train(first)
            train(second)
            summaries = {
                name: evaluation.run(str(folder / name), default_folder(str(folder / name))) for name in MODELS
            }
        write_report([folder / name for name in MODELS], folder)
    return summaries


def _claim(folder: Path, seed: int) -> None:
    record = folder / "demo.json"
    if not record.exists():
        RunFolder(folder).require_empty()
        write_json(record, {"version": VERSION, "seed": seed})
    elif (stored := read_versioned(record, VERSION)["seed"]) != seed:
        raise InputError(f"{folder} holds the demo with --seed {stored}. Pass that seed, or another --run_dir.")
