"""The demo from start to end. Each part is skipped if it is done, so a stopped demo continues."""

from pathlib import Path
from typing import Any

from openrlhf_lapo.evaluation.planning import BenchmarkLoader, as_validated
from openrlhf_lapo.evaluation.results import EVAL_FOLDER
from openrlhf_lapo.evaluation.runner import Evaluation
from openrlhf_lapo.experiments.demo.setup import MODELS, STAGES, placement, prepare
from openrlhf_lapo.reports import write_report
from openrlhf_lapo.runs.chatter import LOG_FILE, chatter_to
from openrlhf_lapo.runs.inheritance import resolve_settings
from openrlhf_lapo.runtime.cluster import connect, keeping_workers
from openrlhf_lapo.runtime.files import locked
from openrlhf_lapo.training.run import train


def run_demo(folder: Path, seed: int, device: str) -> dict[str, dict[str, Any]]:
    """Returns the evaluation summary of each of MODELS."""
    common = placement(folder, device) | {"train.seed": seed, "eval.steps": 8, "inherit": False}
    stages = [
        resolve_settings(
            recipe, common | {"run_dir": str(folder / name), "actor.model_name_or_path": str(folder / start)}
        )
        for name, (recipe, start) in STAGES.items()
    ]
    prepare(folder, seed)
    with locked(folder):
        settings = as_validated(stages[0], {"seed": seed})
        benchmarks = BenchmarkLoader().load(settings)
        with chatter_to(folder / LOG_FILE), connect(gpus=0 if device == "cpu" else None), keeping_workers():
            for stage in stages:
                train(stage)
            summaries = {
                name: Evaluation(str(folder / name), settings, benchmarks, folder / name / EVAL_FOLDER).run()
                for name in MODELS
            }
        write_report([folder / name for name in MODELS], folder)
    return summaries
