"""The 4-GPU layout, on four logical GPUs."""

import os
import sys
from contextlib import ExitStack

import psutil
import pytest
import ray
import toy_task
from safetensors.torch import load_file
from test_sampling import sample
from transformers import AutoModelForCausalLM

from openrlhf_lapo.run_folder import RunFolder
from openrlhf_lapo.training.inputs import Inputs
from openrlhf_lapo.training.loop import train
from openrlhf_lapo.training.trainer import Trainer

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def describe(_):
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    variables = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR")}
    return variables | {"listening": [tuple(address) for address in listening]}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("sampler", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_each_rank_shares_its_own_gpu_with_an_engine_that_gets_the_new_weights(cluster, toy, tmp_path, sampler):
    more = {"actor.num_gpus_per_node": None, "actor.adam.lr": 3e-3, "sampler": sampler}
    settings, run = toy_task.settings(toy, tmp_path, more), RunFolder(tmp_path)
    run.claim({})
    with ExitStack() as stack:
        trainer = Trainer(stack, Inputs(settings), run, None)
        pool = trainer.rollouts.pool
        ranks, engines = (
            ray.get([actor.__ray_call__.remote(describe) for actor in group.actors])
            for group in (trainer.learners, pool)
        )
        trainer.run_until(2)
        pool.wake(trainer.learners.export_weights())
        prompt = trainer.inputs.prompts.encode(["12%2<think>"])[0]
        # Requests are dealt in turn, so each engine gets four.
        rollouts = sample(pool, [prompt] * 16, max_new_tokens=20)

    devices = [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks]
    assert len(set(devices)) == 4
    assert all(device.isdigit() for device in devices)
    assert [engine["CUDA_VISIBLE_DEVICES"] for engine in engines] == devices
    for cache in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR"):
        assert len({process[cache] for process in ranks + engines}) == 8
    addresses = [address for process in ranks + engines for address in process["listening"]]
    assert len({port for _, port in addresses}) == len(addresses) > 8
    assert {host.removeprefix("::ffff:") for host, _ in addresses} == {"127.0.0.1"}

    old, new = (AutoModelForCausalLM.from_pretrained(p) for p in (toy / "model", run.latest_checkpoint().model_folder))
    for rollout in rollouts:
        response = rollout.token_ids.tolist()
        gaps = [abs(rollout.logprobs - toy_task.plain_logprobs(m, prompt, response)).mean() for m in (new, old)]
        assert gaps[0] < min(0.03, gaps[1] / 3)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "zero"), [(3, 2), (3, 3), (4, 3)])
def test_any_number_of_ranks_trains_as_one_does(cluster, toy, tmp_path, ranks, zero):
    common = {"ds.param_dtype": "fp32", "actor.adam.eps": 1e-5}
    layout = {"actor.num_gpus_per_node": ranks, "ds.zero_stage": zero}
    train(toy_task.settings(toy, tmp_path / "one", common))
    train(toy_task.settings(toy, tmp_path / "many", common | layout | {"stop_after_step": 2}))
    train(toy_task.settings(toy, tmp_path / "many", common | layout))
    for one, many in zip(*(RunFolder(tmp_path / name).metrics() for name in ("one", "many")), strict=True):
        for key in ("accuracy", "length/mean", "budget/mean", "lr", "grad_norm", "kl", "policy_loss"):
            assert many[key] == pytest.approx(one[key], rel=1e-3, abs=1e-6)
    start, one, many = (
        load_file(folder / "model" / "model.safetensors") for folder in (toy, tmp_path / "one", tmp_path / "many")
    )
    for name in one:
        assert (many[name] - one[name]).norm() < 0.01 * (one[name] - start[name]).norm()
