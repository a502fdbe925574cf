"""The report on a comparison of methods, from runs whose figures can be checked on paper."""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from report_runs import comparison, edit_json, edit_settings
from test_report_formats import COMMAND, NAME

from openrlhf_lapo.cli.main import main
from openrlhf_lapo.experiments.compare import parse_entries
from openrlhf_lapo.reports import write_comparison
from openrlhf_lapo.reports.claims import check_claims, sum_up
from openrlhf_lapo.reports.plan import Entry, Plan
from openrlhf_lapo.reports.study import read_study
from openrlhf_lapo.reports.study_tables import lay_out_study
from openrlhf_lapo.runtime.errors import InputError

UNSETTLED = "not settled by these seeds"
STEADY = [(80, 50)] * 3


def tables(folder):
    """By title: the note, and each line's cells by its first."""
    study = read_study(folder)
    return {
        table.title: (table.note, {line.cells[0].text: [cell.text for cell in line.cells[1:]] for line in table.lines})
        for table in lay_out_study(study, check_claims(study))
    }


def claim(folder, number, entries, options=None):
    return check_claims(read_study(comparison(folder, entries, options)))[number]


def test_a_plan_comes_back_as_it_was_written(tmp_path):
    plan = Plan("demo", "base", 40, 0.95, [Entry("a:b=1", "a", {"method.b": 1}, None, {10: "a/10", 2: "a/2"})])
    plan.write(tmp_path)
    assert Plan.read(tmp_path) == plan
    edit_json(tmp_path / "comparison.json", lambda value: value["entries"][0].pop("runs"))
    with pytest.raises(InputError, match=r"damaged at entries\.0\.runs"):
        Plan.read(tmp_path)


def test_the_table_has_means_with_students_interval_and_hides_no_seed(tmp_path):
    entries = {
        "lapo_d": [(80, 50)] * 3,
        "lapo_i": [(82, 40, 20), (84, 40, 22), (86, 40, 24)],
        "additive:penalty=0.1": [(70, 30, 20), (70, 30, 29), (70, 30, 41)],
    }
    _, rows = tables(comparison(tmp_path, entries))["Methods compared"]
    assert rows["Base"] == ["80.0", "70.0", "100.0", "0.0", "0", "-"]
    # t = 4.303 for three seeds, whose standard deviation is 2.
    assert rows["LAPO-I"] == ["84.0 ± 5.0", "40.0 ± 0.0", "50.0 ± 0.0", "42.0 ± 2.5", "120", "22 ± 5"]
    assert rows["LAPO-D"][-2:] == ["60", "not reached (0 of 3)"]
    assert rows["Additive, penalty=0.1"][-1] == "≥ 30 (2 of 3)"


def test_entries_that_differ_in_one_number_make_a_frontier(tmp_path):
    labels = ["additive:penalty=10", "additive:penalty=2", "gr3:alpha=1", "gr3:alpha=2,calibration_steps=3", "acc_only"]
    folder = comparison(tmp_path, dict.fromkeys(labels, STEADY))
    plan = Plan.read(folder)
    replace(plan, entries=parse_entries_like(plan)).write(folder)
    (sweep,) = read_study(folder).sweeps
    assert (sweep.method, sweep.key, [value for value, _ in sweep.points]) == ("additive", "penalty", [2, 10])
    write_comparison(folder)
    assert "Frontiers of accuracy against tokens" in (folder / "report.html").read_text()


def parse_entries_like(plan):
    parsed = parse_entries([entry.label for entry in plan.entries], [0])
    return [replace(entry, changes=own.changes) for entry, own in zip(plan.entries, parsed, strict=True)]


def test_benchmarks_weigh_the_same_and_the_limit_itself_is_within_it(tmp_path):
    options = {"grpo": {"correct": lambda at: at < 10}}
    found = tables(comparison(tmp_path, {"grpo": [(0, 39)]}, options, sizes={"small": 10, "large": 100}))
    assert found["Methods compared"][1]["GRPO"][:4] == ["55.0", "39.0", "0.0", "55.0"]
    assert found["By benchmark"][1]["GRPO"] == ["100.0", "39.0", "10.0", "39.0"]


def test_one_seed_has_no_interval_and_settles_nothing(tmp_path):
    entries = {"acc_only": [(70, 70)], "lapo_i": [(90, 20)], "gdpo": [(80, 40)], "dara_sym": [(80, 40, 12)]}
    note, rows = tables(comparison(tmp_path, entries))["Methods compared"]
    assert "no interval" in note
    assert rows["DARA-Sym"] == ["80.0", "40.0", "50.0", "40.0", "60", "12"]
    assert [one.verdict for one in check_claims(read_study(tmp_path))] == [UNSETTLED, UNSETTLED, None]


def test_declared_budgets_are_shown_and_the_extension_is_named_and_left_out_of_the_claim(tmp_path):
    label = "lapo_i:self_declare=true"
    options = {label: {"settings": {"method.self_declare": True}, "declared": lambda at: at % 2 if at < 96 else None}}
    found = tables(comparison(tmp_path, {"acc_only": STEADY, label: STEADY}, options))
    row = {"LAPO-I, self_declare=true (our extension)": ["96.0 ± 0.0", "1.00 ± 0.00"]}
    assert found["Self-declared budgets"][1] == row
    assert not any(title.startswith("Claim") for title in found)


def test_a_correlation_that_one_seed_lacks_gets_no_mean(tmp_path):
    comparison(tmp_path, {"lapo_i": STEADY}, {"lapo_i": {"declared": lambda at: at % 2}})
    responses = tmp_path / "0/seed_1/eval/responses.jsonl"
    responses.write_text(responses.read_text().replace('"declared": 0', '"declared": 1'))
    assert tables(tmp_path)["Self-declared budgets"][1]["LAPO-I"][1] == "undefined for 1 of 3 seeds"


@pytest.mark.parametrize(
    ("lapo", "verdict"),
    [
        ([(69, 30), (79, 41), (89, 50)], "holds"),
        ([(60, 30), (71, 41), (80, 50)], "fails"),
        ([(70, 60), (80, 71), (90, 80)], "fails"),
        ([(68, 30), (80, 41), (92, 50)], UNSETTLED),
        ([(70, 49), (80, 62), (90, 60)], UNSETTLED),
    ],
)
def test_lapo_has_to_be_shorter_and_as_accurate_seed_by_seed(tmp_path, lapo, verdict):
    assert claim(tmp_path, 0, {"acc_only": [(70, 50), (80, 60), (90, 70)], "lapo_i": lapo}).verdict == verdict


def test_lapo_has_to_beat_every_acc_only_entry(tmp_path):
    found = claim(tmp_path, 0, {"acc_only": STEADY, "acc_only:long": [(90, 50)] * 3, "lapo_i": [(80, 30)] * 3})
    assert [(check.against, check.verdict) for check in found.checks] == [
        ("Acc-Only", "holds"),
        ("Acc-Only, long", "fails"),
    ]
    verdict = sum_up(read_study(tmp_path), [found])
    assert verdict.answer == "no"
    assert verdict.details[0].endswith("fails (it holds in 1 of 2 tests).")


@pytest.mark.parametrize(
    ("dara", "gdpo", "verdict", "difference", "remark"),
    [
        ((20, 25, 30), (30, 36, 39), "holds", -10, ""),
        ((30, 36, 39), (20, 25, 30), "fails", 10, ""),
        ((20, 21, 22), (None, None, 38), "holds", -19, "0 and 2 of their 3 seeds"),
        ((12, 12, None), (20, 20, 20), UNSETTLED, 5 / 3, "1 and 0 of their 3 seeds"),
        ((None,) * 3, (None,) * 3, UNSETTLED, 0, "3 and 3 of their 3 seeds"),
        ((10,) * 3, (10,) * 3, UNSETTLED, 0, "the limit tests nothing"),
        ((20, 20), (21, 21), UNSETTLED, -1, ""),
        ((20, 22, 21) * 3, (20, 22, 21) * 3, "fails", 0, ""),
        ((None,) * 9, (None,) * 9, UNSETTLED, 0, "9 and 9 of their 9 seeds"),
    ],
)
def test_a_seed_that_never_complies_counts_as_late(tmp_path, dara, gdpo, verdict, difference, remark):
    entries = {name: [(80, 40, step) for step in steps] for name, steps in (("dara_asym", dara), ("gdpo", gdpo))}
    (check,) = claim(tmp_path, 1, entries).checks
    assert (check.verdict, check.differences["steps"].mean) == (verdict, pytest.approx(difference))
    assert remark in check.remark


def test_dara_meets_only_the_gdpo_with_its_channel_weights(tmp_path):
    entries = {"dara_sym": [(80, 40, 20)] * 3, "gdpo": [(80, 40, 30)] * 3, "gdpo:heavy": [(80, 40, 12)] * 3}
    found = claim(tmp_path, 1, entries, {"gdpo:heavy": {"settings": {"method.weights.length": 5}}})
    assert (found.verdict, [check.differences["steps"].mean for check in found.checks]) == ("holds", [-10])


@pytest.mark.parametrize("steps", [35, 29])
def test_a_short_run_that_never_complies_is_not_sooner(tmp_path, steps):
    entries = {"dara_sym": STEADY, "gdpo": [(80, 40, 35)] * 3}
    assert claim(tmp_path, 1, entries, {"dara_sym": {"steps": steps}}).verdict == UNSETTLED


@pytest.mark.parametrize(
    ("gr3", "additive", "verdict", "gain", "remark"),
    [
        ((80, 40), [(75, 42), (90, 70)], "holds", 5, ""),
        ((70, 40), [(75, 38)], "fails", -5, ""),
        ((80, 40), [(10, 10), (70, 37), (82, 49)], "holds", 7, "between 37.0 and 49.0"),
        ((80, 40), [(80, 30), (90, 50)], "fails", -5, "may flatter GR3"),
        ((80, 40), [(80, 40), (70, 30)], "fails", 0, ""),
        ((80, 40), [(60, 20)], UNSETTLED, 20, "not comparable"),
        ((80, 40), [(90, 60)], UNSETTLED, -10, "not comparable"),
        ((80, 40), [(70, 60)], "holds", 10, "GR3 is both shorter and more accurate"),
        ((80, 40), [(90, 20)], "fails", -10, "Additive, 0 is both shorter"),
    ],
)
def test_gr3_meets_the_additive_penalty_at_its_own_length(tmp_path, gr3, additive, verdict, gain, remark):
    entries = {"gr3": [gr3] * 2} | {f"additive:{at}": [figures] * 2 for at, figures in enumerate(additive)}
    (check,) = claim(tmp_path, 2, entries).checks
    assert (check.verdict, check.differences["pass1"].mean) == (verdict, pytest.approx(gain))
    assert remark in check.remark


def test_the_papers_figures_are_their_authors_and_only_real_differences_are_listed(tmp_path):
    settings = {"rollout.batch_size": 512, "rollout.n_samples_per_prompt": 16, "rollout.filter_groups_from": 768}
    settings["reward.channels.length"] = "length"
    found = tables(comparison(tmp_path, {"gr3": STEADY, "dara_sym": STEADY}, {"dara_sym": {"settings": settings}}))
    note, rows = found["Where this set-up differs from the DARA paper's maths"]
    assert (rows["Length limit"], rows["Prompt cap, response cap"]) == (["40", "4000"], ["1024, 4096", "1024, 8000"])
    assert not {"Batch", "Rewards", "Learning rate"} & rows.keys()
    assert "The same in both: rewards; batch;" in note
    assert found["Where this set-up differs from the GR3 paper"][1]["Batch"] == ["128 × 8", "not known"]
    note, rows = found["The DARA paper: steps to compliance"]
    assert rows["Qwen3-4B-Instruct-2507"] == ["111", "66", "59"]
    assert note.startswith("The authors' figures")


def test_tool_calling_shows_its_channels_and_the_papers_tool_experiment(tmp_path):
    comparison(tmp_path, {"gdpo": STEADY}, channels=lambda at: {"format": at % 2, "correct": -3})
    for record in tmp_path.rglob("evaluation.json"):
        edit_json(record, lambda value: value["protocol"].update(grader="tool_call"))
    found = tables(tmp_path)
    assert found["Rewards"][1] == {"Base": ["-3.000", "0.500"], "GDPO": ["-3.000 ± 0.000", "0.500 ± 0.000"]}
    assert "BFCL is not run here" in found["The DARA paper: BFCL-v4 at step 100"][0]
    assert found["Where this set-up differs from the DARA paper's tool calling"][1]["Benchmarks"] == ["toy", "BFCL-v4"]


def drop_last_line(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))


def replan(folder, **changes):
    plan = Plan.read(folder)
    replace(plan, entries=[plan.entries[0], replace(plan.entries[1], **changes)]).write(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: shutil.rmtree(run), "seed_2 has not been trained"),
        (lambda run: shutil.rmtree(run / "eval"), "seed_2 has not been evaluated"),
        (lambda run: drop_last_line(run / "metrics.jsonl"), "59 of 60 steps"),
        (lambda run: drop_last_line(run / "eval/responses.jsonl"), "lacks 1 samples"),
        (lambda run: edit_json(run / "eval/evaluation.json", lambda one: one["protocol"].update(top_p=1)), "in top_p"),
        (lambda run: replan(run.parents[1], runs={0: "1/seed_0"}), "the same seeds"),
        (lambda run: replan(run.parents[1], follows="gr3"), "cannot follow"),
    ],
)
def test_an_unfinished_or_uneven_comparison_is_an_error(tmp_path, damage, message):
    damage(comparison(tmp_path, {"grpo": STEADY, "gr3": STEADY}) / "1/seed_2")
    with pytest.raises(InputError, match=message):
        write_comparison(tmp_path)
    assert not list(tmp_path.glob("report.*"))


def test_the_command_writes_every_format_without_torch_and_keeps_labels_as_text(tmp_path):
    entries = {f"gdpo:{NAME}": STEADY, "dara_sym": [(80, 40, 20)] * 3, NAME: STEADY, "my/rule.py": STEADY}
    comparison(tmp_path, entries | {"l1_exact": STEADY})
    prompt = {"text": "Think for {n} tokens.", "place": "question", "n": 32}
    for run in tmp_path.glob("4/seed_*"):
        edit_json(run / "eval/evaluation.json", lambda record: record["model"].update(prompt=prompt))
        edit_settings(run, {"actor.entropy_coef": None, "rollout.filter_groups_from": None})
        (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().replace('"accuracy"', '"reward"'))
    command = [sys.executable, "-W", "error::UserWarning", "-c", COMMAND, "report", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "Of 3 claims, 1 holds, 2 were not tested." in done.stdout
    assert "not a reproduction" in done.stdout

    texts = {path.suffix: path.read_text() for path in tmp_path.glob("report.*")}
    assert texts[".html"].count("<img") == 3
    assert "=1+1 &lt;b&gt;" in texts[".html"]
    assert NAME not in texts[".html"] + texts[".md"] + texts[".tex"]
    assert 'L1-Exact is evaluated with "Think for 32 tokens." in the question.' in texts[".md"]
    assert texts[".tex"].isascii()
    lines = list(csv.DictReader(texts[".csv"].splitlines()))
    assert [line["method"] for line in lines[3:5]] == [f"'{NAME}", "rule.py"]
    assert [line["steps_to_compliance"] for line in lines[1:3]] == ["", "20.0"]
    found = json.loads(texts[".json"], parse_constant=pytest.fail)
    assert [one["verdict"] for one in found["claims"]] == [None, "holds", None]
    assert found["rows"][1]["steps_to_compliance"]["steps"]["by_seed"] == [None] * 3


def test_output_moves_the_files_and_a_comparison_is_reported_alone(tmp_path, capsys):
    folder = str(comparison(tmp_path / "in", {"hapo": [(80, 50)]}, {"hapo": {"steps": 1}}))
    assert main(["report", folder, "--output", str(tmp_path / "out"), "--format", "markdown"]) == 0
    assert capsys.readouterr().out == (tmp_path / "out/report.md").read_text()
    assert not (tmp_path / "in/report.md").exists()
    assert main(["report", folder, f"{folder}/base"]) == 2
    assert "Name it alone" in capsys.readouterr().err
