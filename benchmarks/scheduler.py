"""The seconds that an engine spends outside its model runner, with and without bursts. It needs no GPU.

    .venv-gpu/bin/python benchmarks/scheduler.py

vLLM has its CUDA configuration and the rehearsal's scripted worker, and decodes one step of workload.py.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "rehearsal")]


def measure(burst_steps: int) -> str:
    import sampler as rehearsal

    rehearsal.show_vllm_an_a800()
    import scripted_worker
    from workload import MAX_TOKENS, write_prompts

    from openrlhf_lapo.experiments.selftest.random_models import random_model
    from openrlhf_lapo.rollouts.base import Request, Sampling

    in_the_worker = []

    def timed(method):
        def call(*arguments):
            started = time.perf_counter()
            result = method(*arguments)
            in_the_worker.append(time.perf_counter() - started)
            return result

        return call

    worker = scripted_worker.ScriptedWorker
    worker.execute_model, worker.sample_tokens = timed(worker.execute_model), timed(worker.sample_tokens)
    # As on a card of 80 GB, no sequence is pre-empted.
    scripted_worker.BLOCKS = 80_000
    random_model("model", **rehearsal.SIZES)
    sampler = rehearsal.start_sampler(Path("model").resolve(), burst_steps=burst_steps)
    write_prompts(Path("prompts.jsonl"), 1)
    requests = [
        Request(list(row["problem"].encode()), seed=abs(int(length)))
        for row in map(json.loads, Path("prompts.jsonl").read_text().splitlines())
        for length in row["answer"].split(",")
    ]
    started = time.perf_counter()
    batches = list(sampler.generate(list(enumerate(requests)), 512, Sampling(MAX_TOKENS, 1.0, 1.0, probes=2)))
    seconds = time.perf_counter() - started - sum(in_the_worker)
    tokens = sum(len(completion.token_ids) for batch in batches for _, completion in batch)
    return f"--vllm.burst_steps {burst_steps}: {seconds:.2f} s for {tokens:,} tokens"


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(int(sys.argv[1]))), flush=True)
        os._exit(0)
    from rehearsal.driver import build_driver
    from test_rehearsal import found, rehearse

    with tempfile.TemporaryDirectory() as scratch:
        driver = build_driver(Path(scratch))
        for steps in (1, 64):
            print(found(rehearse(scratch, Path(__file__).resolve(), steps, LD_LIBRARY_PATH=driver)))
