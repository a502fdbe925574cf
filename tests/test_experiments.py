"""The scripts for the paper's tables, on the toy task and with short limits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import toy_task
from test_benchmarks import GPQA, write_csv

from openrlhf_lapo.problems.problem import write_problems

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_every_ablation_trains_and_is_reported_in_the_papers_layout(toy, tmp_path):
    data = tmp_path / "sets"
    for name in ("math500", "aime24", "aime25", "amc23", "olympiadbench"):
        write_problems(data / f"{name}.jsonl", toy_task.PROBLEMS[:3])
    write_csv(data / "gpqa.csv", GPQA[:3])
    for name, count, sign in (("deepscaler", 6100, "+"), ("math_train", 4100, "-")):
        rows = [
            {"problem": f"{n}{sign}{n * 7919 % 10007}", "answer": n % 2, "level": 3} for n in range(100, count + 100)
        ]
        write_csv(data / f"{name}.csv", rows)

    def run(script, *words):
        environment = os.environ | {"LAPO_VENV": sys.prefix, "LAPO_DATA_DIR": str(data)}
        command = ["bash", ROOT / script, *words]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    options = toy_task.options(toy, "unused", {"train.max_steps": 1})
    del options["data.prompt_dataset"]
    run("train_scripts/ablations.sh", *toy_task.as_words(options))
    configs = {path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("runs/*/config.json")}
    assert len(configs) == 11
    assert configs["guidance_range"]["settings"]["method"]["guidance"] == "range"
    assert configs["statistic_min"]["fingerprints"]["model"] == configs["lapo_stage2"]["fingerprints"]["model"]
    assert configs["math_only_stage2"]["mix"] == {"deepscaler": 0, "math_train": 4000}

    short = ["--max_new_tokens", "20", "--samples", "2", "--prompt_template", "{question}<think>", "--device", "cpu"]
    rows = {
        1: ["Base", "LAPO-D", "LAPO-I"],
        2: ["Exact", "Range", "Outside", "Implicit"],
        3: ["Median", "Mean", "Minimum"],
        4: ["Outside", "500"],
        6: ["DeepScaleR only", "MATH only"],
        7: ["GPQA", "LAPO-I"],
    }
    for table, labels in rows.items():
        text = run(f"eval/table{table}.sh", *short)
        print(text)
        assert [label for label in labels if label not in text] == []
        assert "not compare" in text
        assert (tmp_path / "runs" / f"table{table}" / "report.html").exists()
