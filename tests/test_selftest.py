"""`lapo selftest` passes, and each of its checks fails on a fault that is planted in the path that it covers."""

import json
import sys
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from unittest import mock

import pytest
import ray
import torch

from openrlhf_lapo.cli.main import main
from openrlhf_lapo.config.recipes import load_settings
from openrlhf_lapo.experiments.selftest import runner
from openrlhf_lapo.experiments.selftest.bench import Bench
from openrlhf_lapo.experiments.selftest.checks import CHECKS, Mismatch
from openrlhf_lapo.experiments.selftest.full_size import model_shape
from openrlhf_lapo.experiments.selftest.random_models import PAPER_SHAPE
from openrlhf_lapo.learner import attention, logprobs, lora, rank, strategy
from openrlhf_lapo.rollouts import decoding, pool

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
BY_NAME = {check.name: check for check in CHECKS}


def selftest(capsys, tmp_path, *more):
    places = ["--run_dir", str(tmp_path / "run"), "--output", str(tmp_path / "selftest.json")]
    status = main(["selftest", "--json", "--device", "cpu", "--actor.num_gpus_per_node", "1", *places, *more])
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads((tmp_path / "selftest.json").read_text())
    assert {path.name for path in tmp_path.iterdir()} == {"selftest.json", "selftest_libraries.log"}
    return status, report


@pytest.mark.parametrize(
    "more",
    [
        pytest.param("", marks=pytest.mark.slow),
        pytest.param("--sampler vllm", marks=pytest.mark.vllm),
        pytest.param("--actor.num_gpus_per_node 2 --ds.zero_stage 3 --ds.param_dtype fp32", marks=pytest.mark.slow),
        pytest.param("--actor.num_gpus_per_node 2 --ds.adam_offload", marks=pytest.mark.slow),
    ],
)
def test_every_check_passes_and_the_steps_of_the_recipes_shape_are_timed(cluster, toy, tmp_path, capsys, more):
    shape = f"--actor.model_name_or_path {toy / 'model'} --rollout.batch_size 16 --rollout.max_new_tokens 10"
    full_size = [] if more else ["--full_size", *shape.split()]
    status, report = selftest(capsys, tmp_path, *more.split(), *full_size)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert (status, report["device"]) == (0, "cpu")
    assert {check["name"] for check in report["checks"]} >= BY_NAME.keys()
    if full_size:
        found = report["full_size"]
        assert (found["steps"], found["step"]["length/mean"] > 9) == (3 * 625, True)
        assert found["hours"] == pytest.approx(found["step_s"] * 1875 / 3600)


def test_a_failure_names_its_path_and_remedy_and_the_file_holds_no_key(cluster, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cret")
    monkeypatch.setattr(runner, "CHECKS", [BY_NAME["sampler"]])
    monkeypatch.setattr(pool.SamplerPool, "wake", lambda *_: None)
    status, report = selftest(capsys, tmp_path, "--reward.channels.style", "http://me:s3cret@127.0.0.1:9/?key=s3cret")
    (failure,) = (check for check in report["checks"] if not check["passed"])
    assert (status, failure["name"], "--vllm.sync_with_ray" in failure["remedy"]) == (1, "sampler", True)
    assert "s3cret" not in json.dumps(report)


def test_the_papers_shape_is_known_without_a_download():
    assert model_shape("deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B").items() >= PAPER_SHAPE.items()
    assert model_shape("nobody/unknown") is None


def attention_across_sequences():
    real = attention.by_sequence
    return mock.patch.object(
        attention, "by_sequence", lambda q, k, v, _, scale: real(q, k, v, attention.Boundaries([len(q)], "cpu"), scale)
    )


def head_gradient_without_the_temperature():
    real = logprobs._TokenLogprobs.backward
    return mock.patch.object(logprobs._TokenLogprobs, "backward", staticmethod(lambda ctx, up: real(ctx, up * 0.7)))


def a_layer_without_its_gate():
    from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

    return mock.patch.object(Qwen2MLP, "forward", lambda mlp, x: mlp.down_proj(mlp.gate_proj(x) * mlp.up_proj(x)))


def only_the_last_packs_gradient():
    from deepspeed import DeepSpeedEngine

    return mock.patch.multiple(
        DeepSpeedEngine,
        set_gradient_accumulation_boundary=lambda *_: None,
        coalesce_grad_reduction=lambda _: nullcontext(),
    )


def adam_without_bias_correction():
    real = torch._fused_adamw_

    def step(weights, gradients, first, second, largest, steps, **options):
        return real(weights, gradients, first, second, largest, [step + 1000 for step in steps], **options)

    return mock.patch.object(torch, "_fused_adamw_", step)


def a_head_that_is_not_synced():
    real = rank.Learner._gathered
    return mock.patch.object(
        rank.Learner,
        "_gathered",
        lambda learner, **which: ((name, one * ("lm_head" not in name)) for name, one in real(learner, **which)),
    )


def a_cache_that_loses_a_late_block():
    real = decoding.InPlaceLayer.update

    def update(layer, *more, **options):
        keys, values = real(layer, *more, **options)
        values[:, :, 128:144] = 0
        return keys, values

    return mock.patch.object(decoding.InPlaceLayer, "update", update)


def adapters_that_are_not_merged():
    real = lora.merged
    return mock.patch.object(
        lora, "merged", lambda frozen, adapters, how: real(frozen, {k: 0 * v for k, v in adapters.items()}, how)
    )


def a_gradient_of_the_wrong_sign():
    real = strategy.Strategy.backward
    return mock.patch.object(strategy.Strategy, "backward", lambda self, loss, *more: real(self, -loss, *more))


def moments_that_are_not_restored():
    return mock.patch.object(torch.optim.Optimizer, "load_state_dict", lambda *_: None)


FAULTS = {
    "attention": attention_across_sequences,
    "head": head_gradient_without_the_temperature,
    "layers": a_layer_without_its_gate,
    "exchange": only_the_last_packs_gradient,
    "adam": adam_without_bias_correction,
    "sampler": a_head_that_is_not_synced,
    "decoding": a_cache_that_loses_a_late_block,
    "lora": adapters_that_are_not_merged,
    "learning": a_gradient_of_the_wrong_sign,
    "resuming": moments_that_are_not_restored,
}


@contextmanager
def planted(bench, fault):
    def plant(actor):
        actor.fault = fault()
        actor.fault.start()

    actors = bench.trainer.pipeline.pool.actors if fault is FAULTS["decoding"] else bench.trainer.learners.actors
    ray.get([actor.__ray_call__.remote(plant) for actor in actors])
    try:
        yield
    finally:
        ray.get([actor.__ray_call__.remote(lambda actor: actor.fault.stop()) for actor in actors])


def test_each_check_fails_on_a_planted_fault(cluster, tmp_path):
    with ExitStack() as stack:
        bench = Bench(stack, load_settings("lapo_stage1", {"device": "cpu", "actor.num_gpus_per_node": 1}), tmp_path)
        missed = []
        for check in CHECKS:
            with planted(bench, FAULTS[check.name]), suppress(Mismatch):
                missed.append((check.name, check.run(bench)))
    assert missed == []
