import gzip
import logging
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# The models are tiny, and several processes share few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Ray would let anything else on the machine starve its workers.
os.environ.setdefault("RAY_worker_niceness", "0")
# Tests start their own Ray, and never join the user's.
os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real benchmarks, training sets and responses, which is not part of the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip("../shared/data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_runs(tmp_path_factory):
    """Recipes name `runs` and `data` in the working directory, and a stage 2 takes its settings from what is there."""
    with chdir(tmp_path_factory.mktemp("working_directory")):
        yield


@pytest.fixture(autouse=True)
def _plain_logging():
    """`main` points the package's logger at the standard error of the test that called it."""
    yield
    logger = logging.getLogger("openrlhf_lapo")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def cluster():
    """One Ray for all tests, with four logical GPUs. Runs on it pass `device: cpu`."""
    from openrlhf_lapo.runtime.cluster import connect, keeping_workers

    with connect(cpus=1, gpus=4), keeping_workers():
        yield


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with `model` and `problems.jsonl`: see `toy_task`."""
    import toy_task

    return toy_task.build(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def r1_shaped_model(shared_data, tmp_path_factory):
    """Two narrow layers with random weights, under R1-Distill-Qwen-1.5B's tokenizer and configurations."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("r1")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(
        shared_data / "tokenizer", num_hidden_layers=2, layer_types=["full_attention"] * 2, **sizes
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for path in (shared_data / "tokenizer").iterdir():
        if path.suffix == ".gz":
            (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        elif path.name != "config.json":
            shutil.copyfile(path, folder / path.name)
    return folder
