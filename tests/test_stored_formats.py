"""What each released format stored still opens. The folders in data/ were written by that release: never edit them.

format_1 has a base model, a finished and evaluated stage 1, a stage 2 stopped after step 3 of 4, and in `expected`
the end that release 0.1.0 gave it.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import toy_task
from safetensors.torch import load_file

from openrlhf_lapo import checkpoints, models, run_folder
from openrlhf_lapo.cli.main import main
from openrlhf_lapo.evaluation import results
from openrlhf_lapo.methods import records
from openrlhf_lapo.run_folder import RunFolder

DATA = Path(__file__).parent / "data"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "format_1", tmp_path / "copy"))


def train(number, more=None):
    own = {"method.decay": 4} if number == 1 else {"method.sigma": 4, "actor.model_name_or_path": "stage1"}
    options = toy_task.options(Path(), f"stage{number}", {"ds.param_dtype": "fp32"} | own | (more or {}))
    return main(["train", f"lapo_stage{number}", *toy_task.as_words(options)])


def test_each_format_version_has_a_stored_run():
    versions = (checkpoints.VERSION, models.ORIGIN_VERSION, run_folder.VERSION, results.VERSION, records.VERSION)
    assert all((DATA / f"format_{version}").is_dir() for version in range(1, max(versions) + 1))


def test_a_stopped_run_resumes_to_the_end_that_its_release_gave_it(cluster):
    assert (train(1), train(2)) == (0, 0)
    for ours, theirs in zip(RunFolder("stage2").metrics(), RunFolder("expected").metrics(), strict=True):
        expected = {key: value for key, value in theirs.items() if not key.startswith("time/")}
        assert {key: ours[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert records.BudgetTable.read(Path("stage2/budgets.json")) == records.BudgetTable.read(
        Path("expected/budgets.json")
    )
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("stage2/model", "expected"))
    torch.testing.assert_close(*weights, atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    "more", [{"actor.entropy_coef": 0.1}, {"method.self_declare": True}, {"reward.channels.length": "length"}]
)
def test_a_newer_setting_cannot_change_a_stored_run(capsys, more):
    assert train(2, more) == 2
    assert f"holds another run: --{next(iter(more))} was" in capsys.readouterr().err


def test_its_budgets_groups_and_evaluation_open(capsys):
    assert main(["budgets", "stage1"]) == 0
    assert "9 problems, 9 solved" in capsys.readouterr().out
    assert main(["replay", "stage2/groups/step_000003.jsonl", "--method", "lapo_i"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 4

    before = json.loads(Path("stage1/eval/summary.json").read_text())["average"]
    protocol = ["--samples", "2", "--max_new_tokens", "20", "--prompt_template", "{question}<think>", "--dtype", "fp32"]
    for more in (["--benchmarks", "problems.jsonl", *protocol], ["--regrade"]):
        assert main(["eval", "stage1", "--json", *more]) == 0
        assert before.items() <= json.loads(capsys.readouterr().out)["average"].items()
    assert main(["report", "stage1", "--output", "report"]) == 0
    assert "22.2" in capsys.readouterr().out
