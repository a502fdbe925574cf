"""Both engines, through the pool of Ray actors that training uses."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from openrlhf_lapo.config.settings import Vllm
from openrlhf_lapo.experiments.selftest.plain import plain_logprobs
from openrlhf_lapo.experiments.selftest.random_models import random_model
from openrlhf_lapo.learner.weights import CopiedWeights
from openrlhf_lapo.rollouts.base import EngineConfig, Request, Sampling
from openrlhf_lapo.rollouts.drawing import draw, nucleus
from openrlhf_lapo.rollouts.pool import Queue, SamplerPool
from openrlhf_lapo.rollouts.transformers_engine import TransformersEngine
from openrlhf_lapo.rollouts.vllm_engine import GIB, engine_arguments, memory_share
from openrlhf_lapo.runs.models import Model
from openrlhf_lapo.runtime.cluster import reserve
from openrlhf_lapo.runtime.errors import InputError

ENGINES = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]
# The long prompt fills several of vLLM's cache blocks, so a prefix cached under old weights would show.
PROMPTS = [[5, 6, 7], [10 + i * 7 % 250 for i in range(400)]]


def engine_config(path, **changes):
    values = {
        "model_path": path,
        "dtype": "bf16",
        "stop_ids": Model(path).stop_ids,
        "context_tokens": 412,
        "max_num_seqs": 64,
        "enforce_eager": True,
        "gpu_memory_utilization": None,
        "weight_bytes": 0,
        "cache_bytes": 0,
    }
    return EngineConfig(**values | changes)


@contextmanager
def pool_of(kind, config, engines=1):
    with reserve(engines, cpu_only=True) as slots:
        yield SamplerPool(slots, kind, config)


def sample(pool, prompts, temperature=1.0, max_new_tokens=12):
    requests = [Request(prompt, seed, True) for seed, prompt in enumerate(prompts)]
    rollouts = dict(chain.from_iterable(pool.generate(requests, Sampling(max_new_tokens, temperature, 1.0))))
    return [rollouts[index] for index in range(len(prompts))]


def worst_gap(pool, model, temperature):
    prompts = PROMPTS * 2
    return max(
        np.abs(rollout.logprobs - plain_logprobs(model, prompt, rollout.token_ids.tolist(), temperature)).mean()
        for prompt, rollout in zip(prompts, sample(pool, prompts, temperature), strict=True)
    )


@pytest.mark.parametrize("kind", ENGINES)
@pytest.mark.parametrize(
    ("model_type", "tied", "temperature"), [("qwen2", False, 1.0), ("qwen2", True, 0.7), ("llama", True, 1.0)]
)
def test_logprobs_follow_the_weights_through_sleep_and_wake(cluster, tmp_path, kind, model_type, tied, temperature):
    models = [random_model(tmp_path / str(seed), seed, model_type, tie_word_embeddings=tied) for seed in range(3)]
    if model_type == "llama":
        # Some tied checkpoints store the head too.
        stored = load_file(path := tmp_path / "0" / "model.safetensors")
        save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, path, {"format": "pt"})
    with pool_of(kind, engine_config(tmp_path / "0")) as pool:
        assert worst_gap(pool, models[0], temperature) < 0.03
        for before, after in pairwise(models):
            pool.sleep()
            pool.wake([ray.put(CopiedWeights((name, weight.bfloat16()) for name, weight in after.named_parameters()))])
            assert worst_gap(pool, after, temperature) < 0.03
            assert worst_gap(pool, before, temperature) > 0.3


@pytest.mark.parametrize("kind", ENGINES)
def test_sampling_is_independent_and_takes_only_stop_ids_from_the_generation_config(cluster, tmp_path, kind):
    model = random_model(tmp_path)
    stop_ids = list(range(0, 320, 16))
    GenerationConfig(do_sample=True, temperature=0.1, top_p=0.3, top_k=2, eos_token_id=stop_ids).save_pretrained(
        tmp_path
    )
    with pool_of(kind, engine_config(tmp_path), engines=2) as pool:
        # More than the engines work on at once, so these go through the shared queue.
        rollouts = sample(pool, PROMPTS[:1] * 600)
        assert len(sample(pool, [[first, *PROMPTS[1][1:]] for first in range(40)])) == 40, "more than one prefill holds"
        probed = chain.from_iterable(pool.generate([Request([5], seed) for seed in range(9)], Sampling(3, 1, 1, 2)))
        assert {index for index, rollout in probed if rollout.logprobs is not None} == {0, 1, 2, 3}

    # Under the generation config's settings, the first token would nearly always be the likeliest.
    with torch.no_grad():
        logprobs = model(torch.tensor(PROMPTS[:1])).logits[0, -1].log_softmax(-1)
    first = [int(rollout.token_ids[0]) for rollout in rollouts]
    assert logprobs[first].mean().item() == pytest.approx((logprobs.exp() @ logprobs).item(), abs=0.15)
    assert len(set(first)) > 150

    long = [tuple(rollout.token_ids) for rollout in rollouts if len(rollout.token_ids) > 5]
    assert len(set(long)) == len(long) > 300

    # The stop token is counted, and a response that ends with it on the last allowed token is not truncated.
    for rollout in rollouts:
        assert not set(rollout.token_ids[:-1]) & set(stop_ids)
        assert rollout.truncated == (rollout.token_ids[-1] not in stop_ids)
        assert len(rollout.token_ids) == 12 or not rollout.truncated
    assert {rollout.truncated for rollout in rollouts if len(rollout.token_ids) == 12} == {True, False}


@pytest.mark.vllm
def test_bursts_sample_what_single_steps_do(cluster, tmp_path):
    random_model(tmp_path)
    config = engine_config(tmp_path, dtype="fp32", context_tokens=700, max_num_seqs=8, stop_ids=(0, 1))
    # More than are decoded at once. The long prompt's responses may reach the end of the context.
    prompts, results = PROMPTS * 12, []
    for steps in (64, 1):
        with pool_of("vllm", replace(config, burst_steps=steps)) as pool:
            results.append(sample(pool, prompts, max_new_tokens=300))
    assert {(len(one.token_ids) == 300, one.truncated) for one in results[0]} == {(True, True), (False, False)}
    for in_bursts, singly in zip(*results, strict=True):
        assert in_bursts.token_ids.tolist() == singly.token_ids.tolist()
        assert in_bursts.logprobs == pytest.approx(singly.logprobs, abs=1e-3)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_bursts_are_right_in_the_model_runner_that_gpus_use(tmp_path):
    model, results = random_model(tmp_path), []
    for steps in ("64", "1"):
        command = [sys.executable, Path(__file__).with_name("gpu_runner_on_cpu.py"), tmp_path, steps]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-5000:]
        found = json.loads(done.stdout.splitlines()[-1])
        assert "vllm.v1.worker.gpu.model_runner" in found["runner"]
        results.append([tokens for _, tokens, _ in found["responses"]])
        for prompt, tokens, logprobs in found["responses"]:
            assert logprobs is None or logprobs == pytest.approx(plain_logprobs(model, prompt, tokens, 0.7), abs=1e-3)
    assert results[0] == results[1]
    assert min(map(len, results[0])) < max(map(len, results[0])) == 100


def test_a_transformers_sample_depends_on_its_seed_and_not_on_its_batch(tmp_path):
    random_model(tmp_path)
    engine = TransformersEngine(engine_config(tmp_path, dtype="fp32"), "cpu")
    requests = [(seed, Request(prompt, seed)) for seed, prompt in enumerate(PROMPTS * 3)]
    results = [
        {number: r.token_ids.tolist() for step in engine.generate(take, size, Sampling(12, 1, 1)) for number, r in step}
        for size, take in ((1, Queue(requests).take), (4, Queue(requests).take))
    ]
    assert results[0] == results[1]
    assert len(results[0]) == 6


@pytest.mark.parametrize(("top_p", "expected"), [(1.0, [0.1, 0.6, 0.0, 0.3]), (0.8, [0.0, 2 / 3, 0.0, 1 / 3])])
def test_draws_follow_the_nucleus(top_p, expected):
    logits = 2 * torch.tensor([0.1, 0.6, 0.0, 0.3]).log().expand(3000, 4)
    tokens, _ = draw(logits, torch.arange(3000) / 3000, temperature=2.0, top_p=top_p)
    assert (tokens.bincount(minlength=4) / 3000).tolist() == pytest.approx(expected, abs=1e-3)


def test_an_engine_takes_what_the_learner_leaves_less_a_tenth_and_no_more_than_it_can_use(tmp_path):
    random_model(tmp_path)
    small = EngineConfig.of(Model(tmp_path), "bf16", 100, Vllm(max_num_seqs=10))
    assert small.cache_bytes == 1000 * 2 * 2 * 32 * 2, "tokens, keys and values, layers, head size, bytes"
    assert memory_share(80 * GIB, 80 * GIB, small) == pytest.approx(6.25 / 80, abs=0.001)
    large = replace(small, weight_bytes=4 * GIB, cache_bytes=70 * GIB, learner_bytes=13 * GIB)
    assert memory_share(80 * GIB, 80 * GIB, large) == pytest.approx(0.7)
    with pytest.raises(InputError, match="zero_stage 3"):
        memory_share(80 * GIB, 80 * GIB, replace(large, weight_bytes=15 * GIB, learner_bytes=60 * GIB))
    with (
        mock.patch("torch.cuda.mem_get_info", lambda: (80 * GIB, 80 * GIB)),
        pytest.raises(InputError, match="no room"),
    ):
        engine_arguments(replace(large, gpu_memory_utilization=0.9), "cuda")


def test_an_engine_with_room_to_spare_is_told_the_size_of_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 * GIB, 80 * GIB))
    random_model(tmp_path)
    config = replace(engine_config(tmp_path), weight_bytes=4 * GIB, cache_bytes=35 * GIB, learner_bytes=12 * GIB)
    assert engine_arguments(config, "cuda")["kv_cache_memory_bytes"] == 35.25 * GIB
    for crowded in (replace(config, learner_bytes=27 * GIB), replace(config, gpu_memory_utilization=0.5)):
        assert "kv_cache_memory_bytes" not in engine_arguments(crowded, "cuda")


@pytest.mark.vllm
def test_vllm_knows_every_argument_that_a_gpu_engine_gets(tmp_path, monkeypatch):
    from vllm import EngineArgs

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 * GIB, 80 * GIB))
    random_model(tmp_path)
    config = engine_config(tmp_path, gpu_memory_utilization=0.5, enforce_eager=False, learner_bytes=1)
    arguments = EngineArgs(**engine_arguments(config, "cuda"))
    assert (arguments.enable_sleep_mode, arguments.enforce_eager) == (True, False)


def test_a_nucleus_is_whole_whether_or_not_it_fits_among_the_candidates():
    probabilities = torch.tensor([[0.01, 0.9, 0.0, 0.07, 0.02], [0.3, 0.03, 0.25, 0.22, 0.2]])
    kept = nucleus(probabilities, 0.95, candidates=2)
    assert torch.equal(kept, probabilities * torch.tensor([[0, 1, 0, 1, 0], [1, 0, 1, 1, 1]]))
