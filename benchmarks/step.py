"""Times a training step of `lapo_d` against stock OpenRLHF's, on the same model and the same response lengths.

    .venv-vllm/bin/python benchmarks/step.py cpu [WORKLOAD]...      tiny models; needs vLLM's CPU build
    python benchmarks/step.py gpu PART FOLDER                       one GPU's quarter of the paper's step: see gpu.sh

Each figure is the median of the steps after the first. On CPUs stock OpenRLHF is run with several micro-batch sizes,
and the fastest counts.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from openrlhf_lapo.experiments.selftest.random_models import random_model
from openrlhf_lapo.runtime.machine import gpus

HERE = Path(__file__).resolve().parent
STOCK = HERE / "stock"
GROUP = 8


class Workload(NamedTuple):
    prompts: int
    cap: int
    vocabulary: int
    steps: int
    micro_batches: tuple[int, ...]
    """The sizes to try for stock OpenRLHF, which cannot pack on CPUs."""


WORKLOADS = {
    "short": Workload(4, 32, 384, 40, (8,)),
    "medium": Workload(16, 256, 384, 6, (8, 16)),
    "long": Workload(4, 2048, 384, 3, (1, 4)),
    "wide": Workload(2, 64, 151_936, 3, (4,)),
}


def run(*command, **variables) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | variables)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}")
    return result.stdout


def words(values: dict) -> list[str]:
    return [word for key, value in values.items() for word in (f"--{key}", str(value))]


def sizes(prompts: int, cap: int, prompt_cap: int) -> dict:
    """As in the paper's recipe, a step has 8 updates, though none smaller than a group."""
    return {
        "rollout.batch_size": prompts,
        "train.batch_size": max(prompts, GROUP),
        "rollout.max_new_tokens": cap,
        "data.max_len": cap + prompt_cap,
    }


def ours(folder: Path, values: dict, recipe: str = "lapo_stage1") -> dict:
    inputs = {"actor.model_name_or_path": folder / "model", "data.prompt_dataset": folder / "prompts.jsonl"}
    fixed = {"data.prompt_template": "{question}", "train.num_episodes": 1, "actor.num_gpus_per_node": 1}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        printed = run(sys.executable, HERE / "replay.py", recipe, *words(inputs | fixed | values), "--run_dir", scratch)
    steps = json.loads(printed.splitlines()[-1])[1:]
    for step in steps:
        step["passes"] = step["time/old_logprobs"] + step["time/reference"] + step["time/update"]
        step["rest"] = step["time/step"] - step["time/sample"] - step["passes"]
    return {key: statistics.median(step[key] for step in steps) for key in steps[0] if all(key in s for s in steps)}


def stock_seconds(log: str) -> float:
    steps = re.findall(r"Global step.*'timing/step_total': ([\d.]+)", log)
    if len(steps) < 2:
        sys.exit(f"stock OpenRLHF did not finish two steps:\n{log[-3000:]}")
    return statistics.median(map(float, steps[1:]))


def report(label: str, step: dict, stock: float | None = None) -> None:
    total, passes, rest = step["time/step"], step["passes"], step["rest"]
    ratio = f"{stock / total:5.1f}x" if stock else ""
    print(
        f"  {label:24}{total:8.3f} s {ratio}   sampling {step['time/sample']:.3f}, passes {passes:.3f}, "
        f"the rest {rest:.3f} ({rest / total:.1%})",
        flush=True,
    )


def write_cpu_workload(folder: Path, workload: Workload) -> None:
    """Lengths are log-normal, with about a third cut at the cap. A response that is cut is wrong."""
    import numpy as np
    from workload import label_of

    random_model(folder / "model", vocab_size=workload.vocabulary, initializer_range=0.02).bfloat16().save_pretrained(
        folder / "model"
    )
    rng, rows = np.random.default_rng(0), []
    for _ in range(workload.steps * workload.prompts):
        lengths = (0.68 * workload.cap * rng.lognormal(0, 0.7) * rng.lognormal(0, 0.35, GROUP)).clip(2, workload.cap)
        correct = (lengths < workload.cap) & (rng.random(GROUP) < rng.beta(4, 0.8))
        answer = label_of(lengths, correct)
        rows.append({"problem": "".join(rng.choice(list("0123456789"), rng.integers(15, 40))), "answer": answer})
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def on_cpus(folder: Path, name: str, unaided: bool) -> None:
    workload = WORKLOADS[name]
    write_cpu_workload(folder, workload)
    (folder / "unused.py").write_text("reward_func = None\n")
    common, times = sizes(workload.prompts, workload.cap, 64), {}
    for size in workload.micro_batches:
        flags = common | dict.fromkeys(("train.micro_batch_size", "rollout.micro_batch_size"), size)
        flags |= {"data.input_key": "problem", "data.label_key": "answer", "ckpt.output_dir": folder / "out"}
        flags |= {"train.agent_func_path": STOCK / "replay_agent.py", "ckpt.path": folder / "ckpt"}
        launch = STOCK / "cpu/train.py", folder / "model", folder / "prompts.jsonl", folder / "unused.py"
        # It gets as many threads as ours takes.
        threads = os.environ.get("OMP_NUM_THREADS", str(min(len(os.sched_getaffinity(0)), 8)))
        variables = {"OMP_NUM_THREADS": threads, "STOCK_MULTIPLIES_IN_FP32": "" if unaided else "1"}
        log = run(sys.executable, *launch, *words(flags), "--vllm.enable_prefix_caching", **variables)
        times[size] = stock_seconds(log)
    tried = ", ".join(f"{seconds:.3f} s with micro-batches of {size}" for size, seconds in times.items())
    print(f"{name}: {workload.prompts} x {GROUP} responses of up to {workload.cap} tokens; stock takes {tried}")
    common |= {"device": "cpu", "method.decay": workload.cap / 41}
    for sampler in ("vllm", "transformers"):
        report(f"ours, with {sampler}", ours(folder, common | {"sampler": sampler}), min(times.values()))


GPU_PARTS = {
    "step": ("lapo_stage1", {}),
    "40gb": ("lapo_stage1_40gb", {}),
    "24gb": ("lapo_stage1_24gb", {}),
}

GPU_DETAILS = ("time/", "learner_", "length/mean", "logprob_gap", "tied_groups")


def on_a_gpu(folder: Path, part: str) -> None:
    """Two steps, so that a part ends within minutes. All parts draw the same lengths."""
    if not (folder / "prompts.jsonl").exists():
        run(sys.executable, HERE / "workload.py", folder, 2)
    print(gpus()[0].name)
    if part == "stock":
        phases = run("bash", STOCK / "gpu/train.sh", "tuned", folder)
        print(f"  stock OpenRLHF, tuned   {stock_seconds((folder / 'tuned.log').read_text()):8.3f} s{phases}")
    else:
        recipe, more = GPU_PARTS[part]
        step = ours(folder, sizes(32, 4096, 1024) | more, recipe)
        report(part, step)
        print("   ", ", ".join(f"{key} {value:.4g}" for key, value in step.items() if key.startswith(GPU_DETAILS)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    devices = parser.add_subparsers(dest="device", required=True)
    cpu = devices.add_parser("cpu")
    cpu.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    cpu.add_argument("--unaided", action="store_true", help="stock OpenRLHF does not get our faster bf16 products")
    gpu = devices.add_parser("gpu")
    gpu.add_argument("part", choices=["stock", *GPU_PARTS])
    gpu.add_argument("folder", type=Path, help="for the model and the prompts, which are made if they are missing")
    arguments = parser.parse_args()
    if arguments.device == "gpu":
        on_a_gpu(arguments.folder.resolve(), arguments.part)
    else:
        for name in arguments.names or WORKLOADS:
            with tempfile.TemporaryDirectory() as scratch:
                on_cpus(Path(scratch), name, arguments.unaided)
