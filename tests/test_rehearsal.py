"""The CUDA paths on the GPU install, with the device mocked. docs/gpus.md says what this cannot reach."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rehearsal.driver import build_driver

pytestmark = [pytest.mark.rehearsal, pytest.mark.timeout(900)]
SCRIPTS = Path(__file__).parent / "rehearsal"
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "0",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def rehearse(folder, script, *words, **variables):
    command = [sys.executable, "-W", "ignore", SCRIPTS / script, *map(str, words)]
    return subprocess.run(command, cwd=folder, env=os.environ | ENVIRONMENT | variables, capture_output=True, text=True)


def found(result):
    assert result.returncode == 0, result.stderr[-5000:]
    return json.loads(result.stdout.splitlines()[-1])


# This one also names its GPU as Slurm and Kubernetes may, and has a home folder that cannot be written.
ON_A_CLUSTER = {"CUDA_VISIBLE_DEVICES": "GPU-8f6b", "HOME": "/proc/nowhere", "XDG_CACHE_HOME": ""}
# The number of GPUs, the GiB that CUDA reports for each, the recipe with its flags, and variables.
LAYOUTS = {
    "4 GPUs": (4, 79.2, "lapo_stage1", {}),
    "1 GPU": (1, 79.2, "lapo_stage1", ON_A_CLUSTER),
    "ZeRO-3": (4, 79.2, "lapo_stage1 --ds.zero_stage 3", {}),
    "offloading": (1, 39.4, "lapo_stage1_40gb", {}),
    "LoRA on a small card": (1, 22.0, "lapo_stage1_24gb", {}),
    "LoRA for 7B": (4, 79.2, "lapo_stage1_7b", {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_learner_updates_at_full_size_within_its_estimate(tmp_path, layout):
    ranks, card_gib, words, variables = LAYOUTS[layout]
    counts = found(rehearse(tmp_path, "learner.py", ranks, "none", *words.split(), **variables))
    print({key: round(value, 1) for key, value in counts.items() if isinstance(value, float)})
    assert counts["idle_gib"] == pytest.approx(counts["estimated_idle_gib"], abs=1)
    # The estimate also holds 4 GiB for what is no tensor.
    assert counts["peak_gib"] + 3 < counts["estimated_peak_gib"] < 1.2 * counts["peak_gib"] + 4
    assert counts["peak_gib"] + 4 < 0.9 * card_gib
    ran = " ".join(counts["operators"])
    assert all(name in ran for name in ("_flash_attention_forward", "_flash_attention_backward", "_fused_adam"))
    assert all(name in " ".join(counts["kernels"]) for name in ("rms_norm", "rope", "swiglu", "cross_entropy"))
    if ranks > 1 and layout != "ZeRO-3":
        assert counts["exchanged_gradients"] == pytest.approx(2, abs=0.01), "the gradient once, and the weights once"


def test_ligers_softmax_gives_the_plain_values_and_gradients_under_tritons_interpreter():
    program = """if True:
        import torch
        from openrlhf_lapo.learner.logprobs import token_logprobs
        inputs = torch.randn(9, 8, requires_grad=True), torch.randn(70, 8, requires_grad=True)
        targets, upstream = torch.randint(70, (9,)), torch.randn(9)
        plain = (inputs[0] @ inputs[1].T).log_softmax(-1)[range(9), targets]
        fused = token_logprobs(*inputs, targets, 1.0, use_liger=True)
        both = [(one, *torch.autograd.grad(one, inputs, upstream)) for one in (fused, plain)]
        torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
        with torch.no_grad():
            torch.testing.assert_close(token_logprobs(*inputs, targets, 1.0, use_liger=True), fused)
    """
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_in_fp32_attention_gets_no_grouped_keys(tmp_path):
    """They would select the kernel that holds every attention weight."""
    program = """if True:
        import sys, torch
        sys.path.insert(0, sys.argv[1])
        import mocked_gpu
        from openrlhf_lapo.learner import attention
        mocked_gpu.answer_for_the_runtime()
        torch.cuda.is_available = lambda: False
        def attend(q, k, v, enable_gqa, **_):
            assert q.is_cuda and q.shape == k.shape == v.shape and not enable_gqa
            return q
        torch.nn.functional.scaled_dot_product_attention = attend
        boundaries = attention.Boundaries([7], "cpu")
        with torch._subclasses.FakeTensorMode():
            states = [torch.empty(7, heads, 128, device="cuda") for heads in (12, 2, 2)]
            assert attention.by_sequence(*states, boundaries, 1).shape == (7, 12, 128)
    """
    result = subprocess.run([sys.executable, "-c", program, SCRIPTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_tensor_left_on_the_host_is_caught(tmp_path):
    result = rehearse(tmp_path, "learner.py", 1, "device", "lapo_stage1")
    assert result.returncode == 1
    assert re.search(r"two different devices|same device", result.stderr)


@pytest.fixture(scope="module")
def driver_library(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize("head", ["untied", "tied"])
def test_an_engine_sleeps_wakes_and_decodes_and_refuses_a_sync_that_lacks_a_weight(tmp_path, driver_library, head):
    engine = found(rehearse(tmp_path, "sampler.py", head, LD_LIBRARY_PATH=driver_library))
    whole = {"lost": [], "moved": [], "has_the_head": True, "lengths_are_right": True, "truncated": 120, "probed": 2}
    assert engine["syncs"] == [whole, whole]
    long = engine["long"]
    assert (long["wrong"], long["preemptions"] > 0, long["steps_a_plan"] > 20) == ([], True, True)
    assert "k_proj.weight, were left out" in engine["refusal"]
    assert (engine["sleeps"], engine["cuda_graphs"] != "NONE") == (True, True)
    assert engine["share"] == pytest.approx((78.7 - 11.6 - 3) / 79.25 - 0.1, abs=0.001)
