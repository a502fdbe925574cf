"""The learner's work in one step, beside that of release 0.2.0.

    git worktree add ../0.2.0 8bfd4c1
    python benchmarks/learner_work.py time --against ../0.2.0               seconds on CPUs, for two models
    .venv-gpu/bin/python benchmarks/learner_work.py count --against ../0.2.0    arithmetic and bytes at the 1.5B size

`count` runs one GPU's quarter of the paper's step on the rehearsal's mocked GPU, as one of 4 ranks.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
GROUP = 8
# Where release 0.2.0 has the modules that have moved since.
MOVED = {
    "config.recipes": "recipes",
    "learner.attention": "training.attention",
    "learner.group": "training.learners",
    "learner.plan": "training.plan",
    "learner.rank": "training.learner",
    "runtime.cluster": "cluster",
}
QWEN3 = {"hidden_size": 768, "intermediate_size": 2304, "num_hidden_layers": 12, "vocab_size": 32768, "head_dim": 64}


def module(name: str):
    try:
        return importlib.import_module(f"openrlhf_lapo.{name}")
    except ModuleNotFoundError:
        return importlib.import_module(f"openrlhf_lapo.{MOVED[name]}")


def samples_of(rows: list, vocabulary: int) -> list:
    rng, sample = np.random.default_rng(0), module("learner.plan").Sample
    return [
        sample(rng.integers(vocabulary, size=prompt + length, dtype=np.int32), prompt, advantage)
        for prompt, length, advantage in (rows[place] for place in rng.permutation(len(rows)))
    ]


def time_one(job: dict) -> dict:
    values = {"rollout.batch_size": len(job["rows"]) // GROUP, "train.batch_size": 32, "train.max_tokens_per_gpu": 2048}
    values["ds.param_dtype"] = job["dtype"]
    samples = samples_of(job["rows"], 32768)
    with module("runtime.cluster").reserve(1, cpu_only=True) as slots:
        learners = module("learner.group").Learners(slots)
        learners.join([])
        learners.load(module("config.recipes").load_settings("lapo_stage1", values), Path(job["model"]), 10)
        # The first update allocates the optimiser's state.
        learners.learn(samples[:12])
        started = time.perf_counter()
        metrics = learners.learn(samples)
        return {"seconds": time.perf_counter() - started} | {k: v for k, v in metrics.items() if k.startswith("time/")}


def count_one(job: dict) -> dict:
    sys.path.insert(0, str(ROOT / "tests" / "rehearsal"))
    import learner as rehearsal
    import mocked_gpu
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    learner = rehearsal.start_learner(4, lambda: module("learner.rank").Learner)
    if hasattr(learner, "score"):
        rehearsal.answer_for_values()
    rehearsal.without_weights(Path("model"), job["shape"])
    mocked_gpu.compile_kernels_only()

    # A fake tensor cannot tell the operator's formula where the sequences end, so attention is counted here.
    attention, attention_flops = module("learner.attention"), []
    flash = attention.flash

    def counted(query, key, value, boundaries, scale):
        causal_pairs = sum(count * length**2 / 2 for count, length in boundaries.runs)
        attention_flops.append(4 * query[0].numel() * causal_pairs * (3.5 if torch.is_grad_enabled() else 1))
        return flash(query, key, value, boundaries, scale)

    attention.flash = counted
    # The group's own planning, with its one rank in this process.
    group = module("learner.group")
    group.get = list
    # The advantages' values change no count, and fake tensors have none.
    group.set_token_advantages = lambda *_: None
    learners = group.Learners.__new__(group.Learners)
    calls = {name: SimpleNamespace(remote=getattr(learner, name, None)) for name in ("score", "learn")}
    settings = module("config.recipes").load_settings("lapo_stage1", {"train.batch_size": 32} | job["changes"])
    vars(learners).update(actors=[SimpleNamespace(**calls)], _settings=settings, _own_loss=None)
    with FakeTensorMode(allow_non_fake_inputs=True), mocked_gpu.Ledger() as ledger:
        learner.init_model_from_pretrained(settings, Path("model"), 100)
        ledger.reset()
        learners.learn(samples_of(job["rows"], 2))
    return {"PFLOP": (ledger.product_flops + sum(attention_flops)) / 1e15, "GB exchanged": ledger.exchanged / 1e9}


def run(kind: str, source: Path, job: dict) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {
            "PYTHONPATH": str(source.resolve()),
            "CUDA_VISIBLE_DEVICES": "0" * (kind == "count"),
        }
        command = [sys.executable, Path(__file__).resolve(), kind, "--job"]
        done = subprocess.run(
            command, input=json.dumps(job), cwd=scratch, env=environment, text=True, capture_output=True
        )
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    return json.loads(done.stdout.splitlines()[-1])


def show(title: str, results: dict) -> None:
    print(title)
    for label, found in results.items():
        figures = [
            f"{name} {value:.2f} ({value / results['ours'].get(name, value):.2f}x)" for name, value in found.items()
        ]
        print(f"  {label:16}{', '.join(figures)}", flush=True)


def times(sources: dict, folder: Path, dtype: str) -> None:
    """Eight groups with log-normal lengths, of which two are tied, in two updates."""
    from openrlhf_lapo.experiments.selftest.random_models import random_model
    from openrlhf_lapo.runs.models import Model

    rng = np.random.default_rng(0)
    rows = [
        (30, int(length), float(rng.normal()) * (group % 4 > 0))
        for group in range(8)
        for length in (140 * rng.lognormal(0, 0.4, GROUP)).clip(8, 256)
    ]
    random_model(folder, 0, "qwen3", num_attention_heads=12, num_key_value_heads=4, initializer_range=0.02, **QWEN3)
    models = {"SmolLM2-135M": Model.find("HuggingFaceTB/SmolLM2-135M-Instruct").path, "A random Qwen3": folder}
    for name, path in models.items():
        job = {"rows": rows, "model": str(path), "dtype": dtype}
        show(name, {label: run("time", source, job) for label, source in sources.items()})


def counts(sources: dict, folder: Path) -> None:
    from workload import write_prompts

    from openrlhf_lapo.experiments.selftest.random_models import PAPER_SHAPE
    from openrlhf_lapo.methods import Group, make_method

    write_prompts(folder / "prompts.jsonl", 1)
    rows = []
    for line in map(json.loads, (folder / "prompts.jsonl").read_text().splitlines()):
        drawn = np.array(line["answer"].split(","), dtype=float)
        group = Group("", abs(drawn), {"correct": 1.0 * (drawn > 0)})
        (advantages,) = make_method({"name": "lapo_d"}).advantages([group], 4096)
        rows += [(len(line["problem"]), int(n), float(a)) for n, a in zip(group.lengths, advantages, strict=True)]
    job = {"rows": rows, "shape": PAPER_SHAPE, "changes": {}}
    results = {label: run("count", source, job) for label, source in sources.items()}
    # Stock OpenRLHF scores every sample under both models and trains on all, as a KL penalty in the reward makes us do.
    stock = run("count", ROOT, job | {"changes": {"algo.kl.use_loss": False}})
    tied = np.mean([not advantage for *_, advantage in rows])
    show(f"{len(rows)} responses, {tied:.0%} of them tied", results | {"stock's passes": {"PFLOP": stock["PFLOP"]}})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["time", "count"])
    parser.add_argument("--against", type=Path, help="a checkout of release 0.2.0")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32", help="the precision for `time`")
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps({"time": time_one, "count": count_one}[arguments.kind](json.load(sys.stdin))), flush=True)
        os._exit(0)
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = {"ours": ROOT} | ({"0.2.0": arguments.against} if arguments.against else {})
        if arguments.kind == "time":
            times(checkouts, Path(scratch), arguments.dtype)
        else:
            counts(checkouts, Path(scratch))
