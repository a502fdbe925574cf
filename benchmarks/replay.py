"""Runs the real trainer on responses whose lengths and correctness are given, and prints each step's metrics.

    python benchmarks/replay.py RECIPE [--key value]...

Random weights never stop or answer by themselves, so each problem's answer is JSON with `lengths` and `correct` for
its group. Everything else is the product's: the engines, decoding, grading, the method, the learner and the logs.
"""

import json
import sys
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

from openrlhf_lapo.cli.main import main
from openrlhf_lapo.recipes import load_settings, parse_overrides
from openrlhf_lapo.run_folder import RunFolder
from openrlhf_lapo.sampling import pool
from openrlhf_lapo.sampling.base import Request
from openrlhf_lapo.sampling.graded import GradedSampler


@dataclass(frozen=True)
class Scripted(Request):
    tokens: int = 0


class ScriptedSampler(pool.Sampler):
    def start(self, kind, config, device, index):
        super().start(kind, config, device, index)
        (script_vllm if kind == "vllm" else script_transformers)(self.engine, config.stop_ids[0])


def script_vllm(engine, _):
    add, submit = engine._add, engine._llm.llm_engine.add_request

    def never_stopping(number, prompt, parameters):
        parameters.ignore_eos, parameters.stop_token_ids = True, []
        return submit(number, prompt, parameters)

    engine._llm.llm_engine.add_request = never_stopping
    engine._add = lambda number, request, sampling: add(
        number, request, replace(sampling, max_new_tokens=request.tokens)
    )


def script_transformers(engine, stop):
    """A request's last random number is marked, and only that one draws the end of the sequence."""
    from openrlhf_lapo.sampling import transformers_engine

    decode, draw = engine._decode, transformers_engine.draw

    class Marked(np.random.Generator):
        def __init__(self, request):
            super().__init__(np.random.PCG64(request.seed))
            self.last = request.tokens - 1

        def random(self, size, dtype):
            return np.where(np.arange(size) == self.last, 0, super().random(size, dtype) * 0.99 + 0.005).astype(dtype)

    def scripted_draw(logits, uniforms, temperature, top_p):
        token, logprob = draw(logits, uniforms, temperature, top_p)
        return token.where(token != stop, stop + 1).where(uniforms != 0, stop), logprob

    transformers_engine.draw = scripted_draw
    engine._decode = lambda requests, sampling: decode([replace(r, seed=Marked(r)) for r in requests], sampling)


def scripted_stream(self, requests, golds, sampling, stream=GradedSampler.stream):
    drawn = [json.loads(gold) for gold in golds]
    plan = [
        (one["lengths"][i % len(one["lengths"])], one["correct"][i % len(one["lengths"])])
        for i, one in enumerate(drawn)
    ]
    scripted = [Scripted(**vars(request), tokens=tokens) for request, (tokens, _) in zip(requests, plan, strict=True)]
    for index, response in stream(self, scripted, golds, sampling):
        assert response.length == plan[index][0]
        yield index, replace(response, verdict=replace(response.verdict, correct=plan[index][1]))


if __name__ == "__main__":
    with (
        mock.patch.object(pool, "Sampler", ScriptedSampler),
        mock.patch.object(GradedSampler, "stream", scripted_stream),
    ):
        status = main(["train", *sys.argv[1:]])
    print(json.dumps(RunFolder(load_settings(sys.argv[1], parse_overrides(sys.argv[2:])).run_dir).metrics()))
    sys.exit(status)
