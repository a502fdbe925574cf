"""The checks. Each returns what it found, and raises Mismatch if a fast path is wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from openrlhf_lapo.experiments.selftest import on_ranks
from openrlhf_lapo.experiments.selftest.bench import Bench
from openrlhf_lapo.experiments.selftest.plain import distance, make_samples, plain_gradient, plain_logprobs
from openrlhf_lapo.learner.plan import Sample
from openrlhf_lapo.rollouts.base import Completion, Request, Sampling
from openrlhf_lapo.runtime.errors import RunError
from openrlhf_lapo.training.loop import take_step

# Rounding in bf16 comes to under 1.5% in these checks, and a wrong term to tens of percent.
_TOLERANCE = {"bf16": 0.04, "fp32": 0.002}
_ONE_UPDATE = {"train.batch_size": 128, "actor.max_norm": 0, "algo.kl.init_coef": 0.5}
# The long prompt fills several of vLLM's cache blocks, so a prefix that was cached under old weights would show.
_PROMPTS = ([5, 6, 7], [10 + position * 7 % 250 for position in range(400)])
_MOST_GAP = 0.05
_LONG_TOKENS, _STRETCH, _MOST_STRETCH_GAP = 300, 16, 0.015
# It usually takes 5.
_MOST_LEARNING_STEPS = 16


class Mismatch(RunError):
    """A fast path does not give what the plain one does."""


@dataclass(frozen=True)
class PathCheck:
    name: str
    run: Callable[[Bench], str]
    remedy: str


def _require_close(bench: Bench, errors: Sequence[float], tolerance: float | None = None) -> str:
    """`errors` has one for each rank."""
    tolerance = tolerance or _TOLERANCE[bench.settings.ds.param_dtype]
    for rank, error in enumerate(errors):
        if not error <= tolerance:
            raise Mismatch(
                f"on rank {rank} it is off by {error:.2g} of the plain result, where {tolerance:g} is allowed"
            )
    return f"within {max(errors):.1g} of the plain result"


def _attention(bench: Bench) -> str:
    return _require_close(bench, bench.on_ranks(on_ranks.attention_error))


def _head(bench: Bench) -> str:
    return _require_close(bench, bench.on_ranks(on_ranks.head_error))


def _layers(bench: Bench) -> str:
    model, pack = bench.models[0], make_samples(16)
    parts = [np.split(sample.token_ids, [sample.prompt_length]) for sample in pack]
    logprobs = np.concatenate([plain_logprobs(model, prompt, response) for prompt, response in parts])
    gradient = plain_gradient(model, model, pack, bench.settings)
    found = bench.on_ranks(on_ranks.model_logprobs_and_gradient, bench.paths[0], pack)
    errors = [np.max([distance(values, logprobs), distance(own, gradient)]) for values, own in found]
    return _require_close(bench, errors)


def _exchange(bench: Bench) -> str:
    settings = bench.load(changes=_ONE_UPDATE | {"actor.adam.betas": [0, 0.95]})
    samples = make_samples(48)
    bench.trainer.learners.learn(samples)
    expected = plain_gradient(bench.models[0], bench.models[0], samples, settings)
    return _require_close(bench, [distance(moment, expected) for _, moment in bench.on_ranks(on_ranks.policy_state)])


def _adam(bench: Bench) -> str:
    """PyTorch's plain Adam is given the gradients that the fused one got, which follow from its first moment."""
    adam = bench.load(changes=_ONE_UPDATE | {"actor.adam.lr": 1e-3}).actor.adam
    start = torch.nn.utils.parameters_to_vector(bench.models[0].parameters()).detach()
    weights = start.clone().requires_grad_()
    plain = torch.optim.AdamW([weights], adam.lr, adam.betas, adam.eps, weight_decay=0, foreach=False)
    last_moment = np.zeros(len(start), np.float32)
    for seed in range(3):
        bench.trainer.learners.learn(make_samples(16, seed))
        states = bench.on_ranks(on_ranks.policy_state)
        moment = states[0][1]
        weights.grad = torch.tensor((moment - adam.betas[0] * last_moment) / (1 - adam.betas[0]))
        plain.step()
        last_moment = moment
    moved = (weights.detach() - start).numpy()
    return _require_close(bench, [distance(own - start.numpy(), moved) for own, _ in states], _TOLERANCE["fp32"])


def _sample(bench: Bench, requests: Sequence[Request], sampling: Sampling) -> dict[int, Completion]:
    """With the learner's present weights."""
    pool = bench.trainer.pipeline.pool
    pool.wake(bench.trainer.learners.export_weights())
    try:
        return dict(chain.from_iterable(pool.generate(requests, sampling)))
    finally:
        pool.sleep()


def _sampler(bench: Bench) -> str:
    """The engines have started with one model, and are asleep. They get two others from the learner."""
    pool = bench.trainer.pipeline.pool
    # Requests are dealt in turn, so each engine gets each prompt twice.
    prompts = [prompt for prompt in _PROMPTS * 2 for _ in pool.actors]
    requests = [Request(prompt, seed, with_logprobs=True) for seed, prompt in enumerate(prompts)]
    worst = 0.0
    for sync in (1, 2):
        bench.load(sync)
        for number, completion in _sample(bench, requests, Sampling(12, 0.7, 1.0)).items():
            expected = plain_logprobs(bench.models[sync], prompts[number], completion.token_ids, 0.7)
            gap = float(np.abs(np.subtract(completion.logprobs, expected)).mean())  # type: ignore[arg-type]
            if not gap <= _MOST_GAP:
                raise Mismatch(
                    f"after sync {sync}, engine {completion.engine}'s log-probs are off by {gap:.2g} a token"
                )
            worst = max(worst, gap)
    return f"log-probs within {worst:.1g} a token, through sleep, wake and two syncs"


def _decoding(bench: Bench) -> str:
    """Long responses, which vLLM decodes in bursts. Each stretch is compared, since a fault may begin anywhere."""
    pool = bench.trainer.pipeline.pool
    bench.load()
    requests = [Request(_PROMPTS[0], seed, with_logprobs=True) for seed in range(8 * len(pool.actors))]
    worst, longest = 0.0, 0
    for completion in _sample(bench, requests, Sampling(_LONG_TOKENS, 0.7, 1.0)).values():
        expected = plain_logprobs(bench.models[0], _PROMPTS[0], completion.token_ids, 0.7)
        gaps = np.abs(np.asarray(completion.logprobs) - expected)
        for start in range(0, len(gaps), _STRETCH):
            gap = float(gaps[start : start + _STRETCH].sum()) / _STRETCH
            if not gap <= _MOST_STRETCH_GAP:
                raise Mismatch(f"from token {start}, engine {completion.engine}'s log-probs are off by {gap:.2g} each")
            worst, longest = max(worst, gap), max(longest, len(gaps))
    return f"log-probs within {worst:.1g} a token, in responses of up to {longest} tokens"


def _lora(bench: Bench) -> str:
    """The engines have to follow the adapters, and the reference has to stay the starting model."""
    learners, pool = bench.trainer.learners, bench.trainer.pipeline.pool
    bench.load(changes=_ONE_UPDATE | {"ds.lora.rank": 8, "ds.lora.alpha": 64, "ds.lora.target_modules": "all-linear"})
    for seed in range(3):
        learners.learn(make_samples(16, seed))
    requests = [Request(_PROMPTS[0], seed, with_logprobs=True) for seed in range(8 * len(pool.actors))]
    completions = _sample(bench, requests, Sampling(12, 1.0, 1.0)).values()
    pack = [Sample.of(_PROMPTS[0], completion.token_ids, 0.0) for completion in completions]
    policy, reference = bench.on_ranks(on_ranks.policy_logprobs, pack)[0]
    engines = np.concatenate([np.asarray(completion.logprobs) for completion in completions])
    start = np.concatenate([plain_logprobs(bench.models[0], _PROMPTS[0], one.token_ids) for one in completions])
    gap, drift, moved = (np.abs(a - b).mean() for a, b in ((engines, policy), (reference, start), (policy, start)))
    found = f"the adapters moved log-probs by {moved:.1g} a token, the engines are off by {gap:.1g}"
    if not (max(gap, drift) <= _MOST_GAP < moved):
        raise Mismatch(f"{found}, and the reference by {drift:.1g}")
    return found


def _learning(bench: Bench) -> str:
    bench.load()
    shares: list[float] = []
    while len(shares) < _MOST_LEARNING_STEPS:
        take_step(bench.trainer)
        shares.append(bench.trainer.history[-1]["accuracy"])
        found = f"in {len(shares)} steps, short responses went from {shares[0]:.0%} to {shares[-1]:.0%}"
        if shares[-1] > shares[0] + 0.4:
            return found
    raise Mismatch(found)


def _resuming(bench: Bench) -> str:
    trainer = bench.trainer
    bench.load()
    take_step(trainer)
    trainer.save()
    saved, _ = bench.on_ranks(on_ranks.policy_state)[0]
    trainer.learners.learn(make_samples(32))
    unbroken, _ = bench.on_ranks(on_ranks.policy_state)[0]

    bench.load()
    trainer.learners.restore(trainer.run.checkpoints()[-1].state_folder)
    trainer.learners.learn(make_samples(32))
    resumed = bench.on_ranks(on_ranks.policy_state)
    return _require_close(bench, [distance(own - saved, unbroken - saved) for own, _ in resumed])


_REPORT_IT = "No setting avoids it: please report it."
CHECKS = (
    PathCheck("attention", _attention, "--ds.param_dtype fp32 avoids FlashAttention, at twice the memory."),
    PathCheck("head", _head, "--ds.use_liger_kernel false avoids Liger's softmax, and --ds.param_dtype fp32 bf16."),
    PathCheck("layers", _layers, "--ds.use_liger_kernel false avoids Liger's layers."),
    PathCheck(
        "exchange",
        _exchange,
        "NCCL_P2P_DISABLE=1 avoids direct copies between GPUs, and --actor.num_gpus_per_node 1 any exchange.",
    ),
    PathCheck("adam", _adam, "--ds.adam_offload runs the optimiser on the host instead of the GPU."),
    PathCheck(
        "sampler",
        _sampler,
        "--vllm.sync_with_ray avoids CUDA IPC, --vllm.enforce_eager CUDA graphs, and --sampler transformers vLLM.",
    ),
    PathCheck("decoding", _decoding, "--vllm.burst_steps 1 avoids bursts, and --vllm.enforce_eager CUDA graphs."),
    PathCheck("lora", _lora, "It matters only to runs with --ds.lora.rank."),
    PathCheck("learning", _learning, f"Fix any failure above first. Otherwise: {_REPORT_IT}"),
    PathCheck("resuming", _resuming, f"Try --run_dir on another file system. Otherwise: {_REPORT_IT}"),
)
