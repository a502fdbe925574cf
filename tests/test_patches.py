"""These tests fail once their patch in openrlhf_lapo/runtime/patches.py is no longer needed. Remove both then."""

import ast
import importlib.util
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from openrlhf_lapo.experiments.selftest.plain import plain_logprobs
from openrlhf_lapo.experiments.selftest.random_models import random_model
from openrlhf_lapo.learner import upstream
from openrlhf_lapo.runtime import patches


def source(package, path):
    return Path(*importlib.util.find_spec(package).submodule_search_locations, path).read_text()


def top_level_imports(package, path):
    body = ast.parse(source(package, path)).body
    return {node.module: [name.name for name in node.names] for node in body if isinstance(node, ast.ImportFrom)}


def test_openrlhf_still_imports_flash_attn_and_vllm_unconditionally():
    imports = top_level_imports("openrlhf", "models/ring_attn_utils.py")
    imports |= top_level_imports("openrlhf", "trainer/ray/vllm_engine.py")
    for modules in patches._STAND_INS.values():
        assert modules.items() <= imports.items()


def test_no_stand_in_outlives_the_import():
    for package in patches._STAND_INS:
        assert package not in sys.modules or sys.modules[package].__spec__ is not None


def test_openrlhf_still_synchronises_cuda_when_it_saves():
    barrier = sys.modules[upstream.DeepspeedStrategy.__module__].torch_dist_barrier_and_cuda_sync
    with mock.patch("torch.distributed.barrier"), mock.patch("torch.cuda.synchronize") as synchronize:
        barrier()
    synchronize.assert_called_once()


def test_deepspeed_still_builds_its_shared_memory_operator_when_it_starts():
    from deepspeed.comm.torch import TorchBackend, build_shm_op

    assert "self.shm_comm_op = build_shm_op()" in inspect.getsource(TorchBackend.__init__)
    assert "__compatible_ops__.get(builder.NAME" in inspect.getsource(build_shm_op)


def test_zero_3_still_waits_for_only_its_last_gather():
    assert "launch_handles[-1].wait()" in source("deepspeed", "runtime/zero/partition_parameters.py")


def test_rays_api_server_still_asks_for_cloud_metadata_with_statistics_off():
    """Read from the source: running it would make the request."""
    tree = ast.parse(source("ray", "dashboard/modules/usage_stats/usage_stats_head.py"))
    (run,) = [node for node in ast.walk(tree) if isinstance(node, ast.AsyncFunctionDef) and node.name == "run"]
    text = ast.unparse(run)
    assert text.index("get_cluster_config_to_report") < text.index("usage_stats_enabled")


def test_ray_still_decides_at_import_to_leave_loopback():
    assert "if not ray_constants.ENABLE_RAY_CLUSTER:" in source("ray", "_private/services.py")
    assert "\nENABLE_RAY_CLUSTER = env_bool(" in source("ray", "_private/ray_constants.py")


def test_rays_agents_still_retry_for_a_minute_to_report_their_parents_death():
    assert "publish_error_to_driver(" in source("ray", "_private/process_watcher.py")
    assert re.search(r"publish_error\(.*, 60\)", source("ray", "_private/utils.py"))


@pytest.mark.vllm
def test_vllm_still_keeps_a_stale_tied_head_on_cpu(cluster, tmp_path):
    import ray
    from test_sampling import engine_config, pool_of, sample

    from openrlhf_lapo.learner.weights import CopiedWeights

    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this processor, so vLLM makes no copy of the head")
    random_model(tmp_path / "old", 0, tie_word_embeddings=True)
    new = random_model(tmp_path / "new", 1, tie_word_embeddings=True)
    with pool_of("vllm", engine_config(tmp_path / "old")) as pool:
        pool.sleep()
        ray.get(pool.actors[0].__ray_call__.remote(lambda _: setattr(patches, "refresh_tied_head", id)))
        pool.wake(
            [ray.put(CopiedWeights((name, weight.to(torch.bfloat16)) for name, weight in new.named_parameters()))]
        )
        (rollout,) = sample(pool, [[5, 6, 7]])
    assert abs(rollout.logprobs - plain_logprobs(new, [5, 6, 7], rollout.token_ids.tolist())).mean() > 0.3


@pytest.mark.vllm
def test_vllm_still_does_not_ask_for_amx():
    attention = source("vllm", "v1/attention/backends/cpu_attn.py")
    assert 'return "amx"' in attention
    assert "_init_amx" not in attention + source("vllm", "v1/worker/cpu_worker.py")


def test_deepspeed_still_takes_visible_devices_for_numbers():
    assert 'map(int, os.environ.get("CUDA_VISIBLE_DEVICES"' in source("deepspeed", "accelerator/cuda_accelerator.py")


def test_deepspeed_still_unpickles_anything():
    assert "weights_only=False" in source("deepspeed", "runtime/checkpoint_engine/torch_checkpoint_engine.py")


def test_ray_still_reads_its_authentication_mode_once():
    program = """if True:
        import os
        from ray._raylet import get_authentication_mode
        before = get_authentication_mode()
        os.environ["RAY_AUTH_MODE"] = "token"
        assert get_authentication_mode() == before
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


@pytest.mark.vllm
def test_vllm_still_fails_to_sleep_when_another_program_takes_memory():
    worker = source("vllm", "v1/worker/gpu_worker.py")
    assert 'assert freed_bytes >= 0, "Memory usage increased after sleeping."' in worker
    assert "free_bytes_before_sleep = torch.accelerator.get_memory_info()[0]" in worker


@pytest.mark.vllm
def test_vllm_still_draws_noise_for_the_whole_vocabulary_on_cpu():
    sampler = source("vllm", "v1/sample/ops/topk_topp_sampler.py")
    assert "q[i].exponential_(generator=generator)" in sampler.partition("def forward_cpu")[2].partition("def ")[0]


def test_widened_products_equal_pytorchs_own_up_to_rounding():
    """In a process of its own, since the patch lasts. Only a benchmark can tell whether it is still faster."""
    program = """if True:
        import pytest, torch
        from openrlhf_lapo.runtime import patches

        def products(dtype):
            torch.manual_seed(0)
            x, weight, bias = (torch.randn(*shape).to(dtype).requires_grad_() for shape in ((2, 9, 64), (5, 64), (5,)))
            y = torch.nn.functional.linear(x, weight, bias)
            gradients = torch.autograd.grad(y.square().sum(), (x, weight, bias))
            return y, *gradients, torch.ones(5, 5, dtype=dtype).addmm_(weight, weight.T, beta=3, alpha=0.5)

        tolerances = {torch.bfloat16: 0.01, torch.float32: 0}
        plain = {dtype: products(dtype) for dtype in tolerances}
        torch.ops.mkldnn._is_mkldnn_bf16_supported = lambda: False
        assert patches.multiply_bf16_in_fp32()
        for dtype, tolerance in tolerances.items():
            for ours, theirs in zip(products(dtype), plain[dtype], strict=True):
                assert ours.dtype == dtype and (ours - theirs).norm() <= tolerance * theirs.norm()
        with pytest.raises(RuntimeError, match="dtype"):
            torch.ones(2, 2) @ torch.ones(2, 2).bfloat16()
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
