"""Tokens a second of `lapo eval`, with decoding, grading and saving, against a bare `vllm.LLM` on the same prompts.

    python benchmarks/evaluation.py [--model DIR] [--problems 64] [--max_new_tokens 4096]

It uses one GPU, or vLLM's CPU build. Without --model it makes a tiny one. Starting the engine is not timed.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path
from unittest import mock

from openrlhf_lapo.config.settings import Vllm
from openrlhf_lapo.evaluation.protocol import EvalSettings
from openrlhf_lapo.evaluation.runner import Evaluation
from openrlhf_lapo.experiments.selftest.random_models import random_model
from openrlhf_lapo.problems.benchmarks import Benchmark
from openrlhf_lapo.problems.problem import Problem
from openrlhf_lapo.problems.prompts import PromptBuilder
from openrlhf_lapo.rollouts.base import EngineConfig
from openrlhf_lapo.rollouts.pool import SamplerPool
from openrlhf_lapo.rollouts.vllm_engine import VllmEngine
from openrlhf_lapo.runs.models import Model
from openrlhf_lapo.runtime.machine import gpus
from openrlhf_lapo.runtime.watch import get

SAMPLES = 4


def bare(path: str, items: list[Problem], protocol: EvalSettings) -> float:
    model = Model.find(path)
    prompts = PromptBuilder(model.tokenizer, protocol.prompt_template).ids_of(items)
    context = max(map(len, prompts)) + protocol.max_new_tokens
    llm = VllmEngine(EngineConfig.of(model, "bf16", context, Vllm(burst_steps=1)), "cuda" if gpus() else "cpu")._llm
    from vllm import SamplingParams

    options = SamplingParams(
        n=SAMPLES, temperature=0.6, top_p=0.95, max_tokens=protocol.max_new_tokens, detokenize=False
    )
    started = time.perf_counter()
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], options, use_tqdm=False)
    return sum(len(one.token_ids) for output in outputs for one in output.outputs) / (time.perf_counter() - started)


def ours(path: str, items: list[Problem], protocol: EvalSettings, folder: Path) -> float:
    generate, seconds = SamplerPool.generate, []

    def timed(pool, *arguments):
        get(pool._started)
        started = time.perf_counter()
        # Each batch is graded and saved before the next is asked for.
        yield from generate(pool, *arguments)
        seconds.append(time.perf_counter() - started)

    evaluation = Evaluation(path, protocol, [Benchmark("made_up", "", len(items), items)], folder)
    with mock.patch.object(SamplerPool, "generate", timed):
        summary = evaluation.run()["average"]
    return summary["tokens"] * summary["samples"] / seconds[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--problems", type=int, default=64)
    parser.add_argument("--max_new_tokens", type=int, default=4096)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (path := arguments.model):
            random_model(path := f"{scratch}/model", vocab_size=4096)
        items = [
            Problem(str(number), f"What is {number} squared?", str(number**2)) for number in range(arguments.problems)
        ]
        protocol = EvalSettings(
            max_new_tokens=arguments.max_new_tokens,
            prompt_template="{question}",
            samples=SAMPLES,
            sampler="vllm",
            gpus=1,
        )
        # In a process of its own, which takes its GPU memory with it.
        with multiprocessing.get_context("spawn").Pool(1) as process:
            theirs = process.apply(bare, (path, items, protocol))
        rate = ours(path, items, protocol, Path(scratch, "eval"))
    print(f"bare vLLM {theirs:,.0f} tokens/s, lapo eval {rate:,.0f} tokens/s: {rate / theirs:.0%}")
