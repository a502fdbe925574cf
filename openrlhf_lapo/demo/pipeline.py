"""The demo from start to end. Each part is skipped if it is done, so a stopped demo continues."""

from pathlib import Path
from typing import Any

from openrlhf_lapo.cluster import connect, keeping_workers
from openrlhf_lapo.demo.setup import placement, prepare
from openrlhf_lapo.evaluation.planning import default_folder
from openrlhf_lapo.evaluation.protocol import Protocol
from openrlhf_lapo.evaluation.report import write_report
from openrlhf_lapo.evaluation.runner import Evaluation
from openrlhf_lapo.files import locked
from openrlhf_lapo.problems.benchmarks import load_benchmark
from openrlhf_lapo.recipes import load_settings
from openrlhf_lapo.training.loop import train

# Each model's recipe, and the model that it starts from.
STAGES = {
    "lapo_d": ("demo_stage1", "base"),
    "lapo_i": ("demo_stage2", "lapo_d"),
    "self_declared": ("demo_self_declared", "lapo_d"),
}
MODELS = ("base", *STAGES)


def run_demo(folder: Path, seed: int, device: str) -> dict[str, dict[str, Any]]:
    """Returns the evaluation summary of each of MODELS."""
    common = placement(folder, device) | {"train.seed": seed, "eval.steps": 8}
    stages = [
        load_settings(recipe, common | {"run_dir": str(folder / name), "actor.model_name_or_path": str(folder / start)})
        for name, (recipe, start) in STAGES.items()
    ]
    prepare(folder, seed)
    with locked(folder):
        benchmarks, protocol = [load_benchmark(stages[0].eval.dataset)], Protocol.of(stages[0], seed)
        evaluation = Evaluation(benchmarks, protocol, device=device, gpus=1, vllm=stages[0].vllm)
        with connect(gpus=0 if device == "cpu" else None), keeping_workers():
            for stage in stages:
                train(stage)
            summaries = {
                name: evaluation.run(str(folder / name), default_folder(str(folder / name))) for name in MODELS
            }
        write_report([folder / name for name in MODELS], folder)
    return summaries
