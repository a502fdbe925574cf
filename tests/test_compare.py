import json

import pytest
import toy_task

from openrlhf_lapo.cli.main import main
from openrlhf_lapo.demo.setup import COMPARED
from openrlhf_lapo.methods import METHODS


def planned(capsys, *words):
    assert main(["compare", *words, "--dry-run"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_second_stages_follow_their_own_seeds_first_stage_and_constants_reach_only_their_methods(capsys):
    methods = ["lapo_i", "gr3:saturated=keep,candidates=0.1 0.2,train.num_episodes=6", "l1_max"]
    runs = planned(capsys, "lapo_stage1", "--methods", *methods, "--seeds", "3", "5", "--method.sigma", "60")
    assert [run["method"]["name"] for run in runs] == ["lapo_d", "lapo_i", "gr3", "l1_exact", "l1_max"] * 2
    assert [run["train"]["seed"] for run in runs] == [3] * 5 + [5] * 5
    assert [runs[i]["actor"]["model_name_or_path"] for i in (6, 9)] == [runs[i]["run_dir"] for i in (5, 8)]
    assert (runs[1]["method"]["sigma"], runs[0]["method"]["alpha"], runs[2]["method"]["alpha"]) == (60, 0.7, 0.33)
    assert (runs[2]["method"]["candidates"], runs[2]["train"]["num_episodes"]) == ([0.1, 0.2], 6)


def test_the_demo_compares_every_method_with_its_lengths_scaled(capsys):
    runs = planned(capsys, "demo", "--seeds", "0")
    assert len(runs) == len(COMPARED)
    assert {run["method"]["name"] for run in runs} == set(METHODS)
    assert {run["method"]["sigma"] for run in runs if run["method"]["name"] == "lapo_i"} == {12}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--methods dara", "Did you mean dara_sym?"),
        ("--methods gr3 gr3", "twice"),
        ("--methods gr3:alpa=1", "Did you mean --method.alpha?"),
        ("--methods gr3:alpha", "Write NAME:key=value"),
        ("--methods gdpo:reward.length_limit=9", "cannot be set for one method"),
        ("--methods gr3 --method.sigma 3", "none of the methods has --method.sigma"),
        ("--train.seed 3", "Use --seeds"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(capsys, tmp_path, words, message):
    assert main(["compare", "lapo_stage1", "--run_dir", str(tmp_path), *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_comparison_trains_evaluates_reports_and_is_not_done_twice(cluster, toy, tmp_path, capsys):
    more = {"train.max_steps": 1, "eval.dataset": toy / "problems.jsonl", "eval.max_new_tokens": 30}
    words = toy_task.as_words(toy_task.options(toy, tmp_path, more))
    command = ["compare", "lapo_stage1", "--methods", "gdpo", "dara_asym", "--seeds", "0", "1", *words]
    assert main(command) == 0
    text = capsys.readouterr().out
    assert all(name in text for name in ("Base", "GDPO", "DARA-Asym", "not a reproduction"))
    assert "45.83" in (tmp_path / "report.html").read_text(), "the DARA paper's figure"
    weights = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/seed_*/model/model.safetensors")}
    assert len({path.read_bytes() for path in weights}) > 1
    assert (len(weights), list(tmp_path.glob("*/*/checkpoints"))) == (4, [])
    assert main(command) == 0
    assert capsys.readouterr().out == text
    assert weights == {path: path.stat().st_mtime_ns for path in weights}
