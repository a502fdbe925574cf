"""The demo from start to end. Each part is skipped if it is done, so a stopped demo continues."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from openrlhf_lapo.cluster import connect
from openrlhf_lapo.demo.base_model import train_base_model
from openrlhf_lapo.demo.task import distinct_problems
from openrlhf_lapo.errors import InputError
from openrlhf_lapo.files import read_versioned, write_json
from openrlhf_lapo.models import MODEL_FOLDER
from openrlhf_lapo.problems.problem import write_problems
from openrlhf_lapo.recipes import load_settings
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.loop import train
from openrlhf_lapo.training.measure import sample_groups
from openrlhf_lapo.training.run_folder import VERSION, RunFolder, staged

logger = logging.getLogger(__name__)

TRAINING_PROBLEMS = 256
HELD_OUT_PROBLEMS = 500
# The paper's evaluation: its temperature and top-p, no declaration, and more room than training had.
_EVALUATION = {
    "rollout.n_samples_per_prompt": 4,
    "rollout.temperature": 0.6,
    "rollout.top_p": 0.95,
    "rollout.max_new_tokens": 320,
    "data.max_len": 384,
}


def run_demo(run_dir: Path, seed: int, device: str) -> dict[str, dict[str, float]]:
    """Returns the held-out accuracy and length of `base`, `lapo_d` and `lapo_i`."""
    demo = RunFolder(run_dir)
    on_gpu = device != "cpu" and torch.cuda.device_count() > 0
    training, held_out = demo.path / "train.jsonl", demo.path / "held_out.jsonl"

    def settings(recipe: str, start: str, name: str, more: Mapping[str, Any] = {}) -> Settings:
        common = {
            "run_dir": str(demo.path / name),
            "actor.model_name_or_path": str(demo.path / start),
            "data.prompt_dataset": str(training),
            "train.seed": seed,
            "device": device,
            # Most CPUs have no fast bf16.
            "ds.param_dtype": "bf16" if on_gpu else "fp32",
        }
        return load_settings(recipe, {**common, **more})

    stages = [settings("demo_stage1", "base", "lapo_d"), settings("demo_stage2", "lapo_d", "lapo_i")]
    with demo.locked():
        _claim(demo.path, seed)
        write_problems(training, distinct_problems(TRAINING_PROBLEMS, seed, held_out=False))
        write_problems(held_out, distinct_problems(HELD_OUT_PROBLEMS, seed, held_out=True))
        base = demo.path / "base" / MODEL_FOLDER
        if not base.exists():
            with staged(base) as partial:
                train_base_model(partial, stages[0].data.prompt_template, stages[0].rollout.max_new_tokens, seed)
        with connect(gpus=0 if device == "cpu" else None):
            for stage in stages:
                train(stage)
            evaluation = _EVALUATION | {"data.prompt_dataset": str(held_out)}
            return {
                name: _evaluate(settings("demo_stage1", name, name, evaluation))
                for name in ("base", "lapo_d", "lapo_i")
            }


def _claim(folder: Path, seed: int) -> None:
    record = folder / "demo.json"
    if not record.exists():
        RunFolder(folder).require_empty()
        write_json(record, {"version": VERSION, "seed": seed})
    elif (stored := read_versioned(record, VERSION)["seed"]) != seed:
        raise InputError(f"{folder} holds the demo with --seed {stored}. Pass that seed, or another --run_dir.")


def _evaluate(settings: Settings) -> dict[str, float]:
    path = Path(settings.run_dir, "eval", "summary.json")
    if not path.exists():
        logger.info("Evaluating %s on held-out problems", settings.run_dir)
        groups = list(sample_groups(settings))
        correct, lengths = np.concatenate([g.correct for g in groups]), np.concatenate([g.lengths for g in groups])
        scores = {"pass1": 100 * correct.mean(), "tokens": lengths.mean()}
        counts = {"problems": len(groups), "samples": len(correct)}
        write_json(path, {"version": VERSION, "benchmarks": {"demo": scores | counts}, "average": scores})
    return read_versioned(path, VERSION)["benchmarks"]["demo"]
