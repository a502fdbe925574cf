"""The shell scripts, as a user runs them: each starts or joins a Ray of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import toy_task
from processes import hold_a_save, kill_when, sockets
from test_sampling import engine_config, pool_of, sample
from transformers import AutoModelForCausalLM, AutoTokenizer

from openrlhf_lapo.experiments.selftest.plain import plain_logprobs
from openrlhf_lapo.runs.folder import RunFolder
from openrlhf_lapo.runs.models import Model

SCRIPTS = Path(__file__).resolve().parents[1] / "train_scripts"
# As in a user's shell, where nothing has yet put Ray on loopback.
SET_BY_THE_PRODUCT = ("RAY_", "GLOO_", "NCCL_", "VLLM_", "WANDB_")


def a_users_shell():
    return {name: value for name, value in os.environ.items() if not name.startswith(SET_BY_THE_PRODUCT)}


def invocation(number, options, folder, **variables):
    command = ["bash", SCRIPTS / f"lapo_stage{number}.sh", *toy_task.as_words(options)]
    return command, {"cwd": folder, "env": a_users_shell() | {"LAPO_VENV": sys.prefix} | variables}


def run_stage(number, options, folder, **variables):
    command, place = invocation(number, options, folder, **variables)
    result = subprocess.run(command, capture_output=True, text=True, **place)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{folder / 'runs' / f'lapo_stage{number}' / 'model'}\n"
    return result.stderr


def toy_options(toy, more=None):
    options = toy_task.options(toy, "runs/lapo_stage1", more)
    del options["run_dir"]
    return options


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_local_run_stays_on_loopback_and_resumes_after_a_kill_during_a_save(toy, tmp_path):
    options = toy_options(toy, {"ckpt.save_steps": 1})
    run, seen = RunFolder(tmp_path / "runs" / "lapo_stage1"), set()
    variables, held = hold_a_save(tmp_path / "hook", step=2)

    def saving_for_the_second_time(process):
        seen.update(sockets(process))
        return held.exists()

    command, place = invocation(1, options, tmp_path, **variables)
    kill_when(command, saving_for_the_second_time, **place)
    assert (run.path / "checkpoints" / ".partial" / "_actor").exists()
    assert any("gcs_server" in name for name, _, _ in seen)
    assert not any("dashboard/dashboard.py" in name for name, _, _ in seen), "it would ask for cloud metadata"
    hosts = {(name, end[0]) for name, *ends in seen for end in ends if end}
    assert {(name, host) for name, host in hosts if host.removeprefix("::ffff:") not in ("127.0.0.1", "::1")} == set()

    assert "resuming after step 1" in run_stage(1, options, tmp_path)
    assert [line["step"] for line in run.metrics()] == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("model", "sampler"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "auto"), ("R1's shape", "auto"), ("R1's shape", "vllm")],
)
def test_both_scripts_run_on_the_real_mix(cluster, shared_data, r1_shaped_model, tmp_path, model, sampler):
    short = {"rollout.batch_size": 2, "rollout.n_samples_per_prompt": 4, "rollout.max_new_tokens": 16}
    short |= {"train.batch_size": 4, "train.max_steps": 2, "data.max_len": 1040, "sampler": sampler, "device": "cpu"}
    start = {"actor.model_name_or_path": r1_shaped_model if model == "R1's shape" else model}
    assert "Building the paper's training mix" in run_stage(1, short | start, tmp_path, LAPO_DATA_DIR=str(shared_data))
    run_stage(2, short, tmp_path)

    run = RunFolder(tmp_path / "runs" / "lapo_stage2")
    assert json.loads(run.config_file.read_text())["problems"] > 9900
    # R1's generation config has temperature 0.6 and top-p 0.95, which the learner's log-probs would contradict.
    assert [line["logprob_gap"] < (0.02 if model == "R1's shape" else 0.1) for line in run.metrics()] == [True, True]
    prompt = json.loads((run.path / "examples" / "step_000001.json").read_text())["prompt"]
    assert prompt.endswith("Assistant: <think> I will answer the question with 16 tokens.")

    tokenizer, exported = AutoTokenizer.from_pretrained(run.model_folder), Model(run.model_folder)
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    assert (tokenizer.decode(ids), exported.tokenizer.encode(prompt, add_special_tokens=False)) == (prompt, ids)
    loaded = AutoModelForCausalLM.from_pretrained(run.model_folder)
    assert loaded.dtype == torch.bfloat16
    with pool_of("vllm", engine_config(run.model_folder, context_tokens=len(ids) + 12)) as pool:
        (rollout,) = sample(pool, [ids])
    expected = plain_logprobs(loaded.float(), ids, rollout.token_ids.tolist())
    assert abs(rollout.logprobs - expected).mean() < 0.1


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_joins_two_nodes_at_ray_address(toy, tmp_path):
    # `ray start` refuses a second node on loopback, and would start the server that asks for cloud metadata.
    program = """if True:
        from ray.cluster_utils import Cluster
        from openrlhf_lapo.runtime.patches import ray_without_api_server
        with ray_without_api_server():
            cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        cluster.add_node(num_cpus=1)
        print(cluster.address, flush=True)
        open(0).read()
        cluster.shutdown()
    """
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Workers start in the cluster's directory, where the run's relative paths mean nothing.
    with subprocess.Popen([sys.executable, "-c", program], env=a_users_shell() | loopback, cwd="/", **pipes) as nodes:
        address = nodes.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        run_stage(1, toy_options(toy, {"actor.num_nodes": 2}), tmp_path, RAY_ADDRESS=address, **loopback)
    state = RunFolder(tmp_path / "runs" / "lapo_stage1").latest_checkpoint().state
    assert (state["step"], state["ranks"]) == (4, 2)
