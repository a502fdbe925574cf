"""Real faults in a real `lapo train` with its own Ray. After each, the same command has to finish the same run."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import toy_task
from processes import assert_all_end, hold_a_save

from openrlhf_lapo.cli.main import main
from openrlhf_lapo.runs.folder import RunFolder
from openrlhf_lapo.runtime.errors import InputError
from openrlhf_lapo.runtime.files import json_lines
from openrlhf_lapo.training.run import train

slow = pytest.mark.slow
STEPS = 24
TITLES = {"learner": "ray::Learner", "sampler": "ray::Sampler", "store": "ray::BudgetStore", "grader": "grading.worker"}


@pytest.fixture(scope="module")
def task(toy, tmp_path_factory):
    """Settings under which every part has work: the answers need the grader's worker."""
    path = tmp_path_factory.mktemp("faults") / "problems.jsonl"
    path.write_text(
        json_lines({"question": p.question, "answer": f"\\log_2 {1 + int(p.answer)}"} for p in toy_task.PROBLEMS)
    )
    validation = {"eval.steps": 6, "eval.dataset": path, "eval.max_new_tokens": 20}
    more = {"data.prompt_dataset": path, "train.num_episodes": STEPS // 2, "ckpt.save_steps": 4} | validation
    return lambda run, changes=None: toy_task.options(toy, run, more | (changes or {}))


@pytest.fixture(scope="module")
def unbroken(cluster, task, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    assert main(["train", "lapo_stage1", *toy_task.as_words(task(run))]) == 0
    outcome = toy_task.outcome(run)
    assert [line["step"] for line in outcome["metrics"]] == list(range(1, STEPS + 1))
    return outcome


class Command:
    def __init__(self, options, **variables):
        self.run, self._log = RunFolder(options["run_dir"]), f"{options['run_dir']}.log"
        words = [sys.executable, "-m", "openrlhf_lapo", "train", "lapo_stage1", *toy_task.as_words(options)]
        with open(self._log, "w") as log:  # noqa: PTH123
            self.process = subprocess.Popen(
                words, stderr=log, stdout=log, start_new_session=True, env=os.environ | variables
            )
        self.seen = set()

    def until(self, ready):
        """Whether it came to hold before the command ended."""
        while self.process.poll() is None:
            if ready():
                self.family()
                return True
            time.sleep(0.01)
        return False

    def family(self):
        with suppress(psutil.NoSuchProcess):
            self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return self.seen

    def saving(self):
        return self.run.checkpoints() and (self.run.path / "checkpoints" / ".partial" / "_actor").exists()

    def kill(self, role, number=signal.SIGKILL):
        """Whether a process had that title. Ray rewrites titles as it works, so one look can miss it."""
        if role == "driver":
            self.process.kill()
            return True
        for member in sorted(self.family(), key=lambda process: -process.pid):
            with suppress(psutil.NoSuchProcess):
                if TITLES[role] in " ".join(member.cmdline()):
                    member.send_signal(number)
                    return True
        return False

    def end(self, seconds=60):
        """Its status and its last line, once everything that it started has ended."""
        status = self.process.wait(seconds)
        assert_all_end(self.seen)
        with open(self._log) as log:  # noqa: PTH123
            lines = log.read().splitlines()
        return status, next(
            (line for line in reversed(lines) if line.startswith("lapo train:")), "\n".join(lines[-20:])
        )


@contextmanager
def started(options, **variables):
    command = Command(options, **variables)
    try:
        yield command
    finally:
        command.process.kill()
        command.process.wait()


def assert_resumes(task, run, unbroken):
    assert main(["train", "lapo_stage1", *toy_task.as_words(task(run))]) == 0
    assert toy_task.outcome(run) == unbroken
    assert not list(run.rglob("*.partial"))


@pytest.mark.parametrize(
    ("role", "moment", "message"),
    [
        ("driver", "saving", None),
        ("learner", "saving", "the process of learner rank died"),
        ("learner", "step", "the process of learner rank died"),
        ("sampler", "step", "the process of sampler died"),
        ("store", "step", "the process of the budget store died"),
    ],
)
@slow
def test_a_killed_process_ends_the_run_with_its_name_and_loses_nothing(task, unbroken, tmp_path, role, moment, message):
    variables, _ = hold_a_save(tmp_path / "hook", step=8) if role == "driver" else ({}, None)
    with started(task(tmp_path / "run"), **variables) as command:
        assert command.until(command.saving if moment == "saving" else lambda: len(command.run.metrics()) >= 5)
        assert command.until(lambda: command.kill(role))
        status, last = command.end()
    if message:
        assert (status, message in last) == (1, True), last
        assert f"resumes the run after step {command.run.latest_checkpoint().progress.step}." in last
    assert_resumes(task, tmp_path / "run", unbroken)


@slow
@pytest.mark.parametrize(("role", "then"), [("sampler", None), ("learner", None), ("learner", signal.SIGTERM)])
def test_a_frozen_worker_ends_the_run_and_loses_nothing(task, unbroken, tmp_path, role, then):
    with started(task(tmp_path / "run"), LAPO_STALL_TIMEOUT_S="12") as command:
        assert command.until(lambda: len(command.run.metrics()) >= 5)
        assert command.until(lambda: command.kill(role, signal.SIGSTOP))
        if then:
            command.process.send_signal(then)
        status, last = command.end()
    assert status in ((1, 143) if then else (1,))
    assert then or (f"the process of {role}" in last and " is frozen" in last), last
    assert_resumes(task, tmp_path / "run", unbroken)


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda n: n.name)
def test_a_run_outlives_its_grader(task, unbroken, tmp_path, number):
    with started(task(tmp_path / "run")) as command:
        assert command.until(lambda: command.kill("grader", number))
        assert command.end(200)[0] == 0
    assert toy_task.outcome(tmp_path / "run") == unbroken


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
def test_a_signal_saves_the_last_step(task, unbroken, tmp_path, number):
    # As long as a scheduler's, which is too long for Ray's sockets.
    (temporary := tmp_path / ("t" * 59)).mkdir()
    with started(task(tmp_path / "run", {"ckpt.save_steps": 100}), TMPDIR=str(temporary)) as command:
        assert command.until(lambda: len(command.run.metrics()) >= 3)
        # A terminal signals the whole process group, at Ctrl-C and when it is closed.
        (os.kill if number == signal.SIGTERM else os.killpg)(command.process.pid, number)
        status, last = command.end()
    step = len(command.run.metrics())
    assert (status, last) == (
        128 + number,
        f"lapo train: stopped by {number.name}. The same command resumes the run after step {step}.",
    )
    assert_resumes(task, tmp_path / "run", unbroken)


@slow
def test_sigterm_to_every_process_falls_back_to_a_checkpoint(task, unbroken, tmp_path):
    with started(task(tmp_path / "run")) as command:
        assert command.until(lambda: len(command.run.metrics()) >= 6)
        for member in [command.process, *command.family()]:
            with suppress(psutil.NoSuchProcess):
                member.terminate()
        status, last = command.end()
    assert status in (1, 143), last
    assert_resumes(task, tmp_path / "run", unbroken)


@slow
@pytest.mark.timeout(2400)
def test_twenty_kills_at_random_moments_lose_nothing(cluster, task, tmp_path):
    """On two ranks, so that a death leaves another rank waiting in a collective."""
    rng, roles = random.Random(0), ["driver", "learner", "sampler", "store", "grader"] * 4
    more = {"actor.num_gpus_per_node": 2, "train.num_episodes": 40, "ckpt.save_steps": 2, "train.max_logprob_gap": 5}
    assert main(["train", "lapo_stage1", *toy_task.as_words(task(tmp_path / "unbroken", more))]) == 0
    rng.shuffle(roles)
    while roles:
        with started(task(tmp_path / "run", more)) as command:
            before, begun = len(command.run.metrics()), time.monotonic()
            # A few kills come during start-up, and the others during steps, saves and validation.
            wait = rng.uniform(3, 20) if roles[-1] != "grader" and rng.random() < 0.2 else 600
            assert command.until(lambda: len(command.run.metrics()) > before or time.monotonic() - begun > wait)  # noqa: B023
            while roles:
                time.sleep(rng.uniform(0, 1))
                assert command.until(lambda: command.kill(roles[-1]))
                if (role := roles.pop()) != "grader":
                    break
            killed = time.monotonic()
            status, last = command.end(60 if role != "grader" else 300)
        print(f"{role}: status {status} after {time.monotonic() - killed:.1f} s, at step {len(command.run.metrics())}")
        assert status == {"driver": -9, "grader": 0}.get(role, 1), last
        assert status != 1 or " died" in last, last
    assert main(["train", "lapo_stage1", *toy_task.as_words(task(tmp_path / "run", more))]) == 0
    assert toy_task.outcome(tmp_path / "run") == toy_task.outcome(tmp_path / "unbroken")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_damaged_newest_checkpoint_is_set_aside_for_the_one_before(task, unbroken, tmp_path, capsys):
    assert main(["train", "lapo_stage1", *toy_task.as_words(task(tmp_path, {"stop_after_step": 20}))]) == 0
    (shard,) = tmp_path.glob("checkpoints/step_000020/_actor/state/*optim_states.pt")
    flip_a_bit(shard)
    assert_resumes(task, tmp_path, unbroken)
    assert "optim_states.pt has changed" in capsys.readouterr().err
    assert len(list(tmp_path.glob("checkpoints/damaged_step_000020_*"))) == 1

    shutil.rmtree(tmp_path / "model")
    (tmp_path / "checkpoints" / "step_000024" / "model" / "budgets.json").unlink()
    (tmp_path / "checkpoints" / "step_000020" / "state.json").write_text("")
    with pytest.raises(
        InputError, match=r"every checkpoint.*budgets\.json is missing.*state\.json is missing or unread"
    ):
        train(toy_task.load_settings("lapo_stage1", task(tmp_path)))
    assert len(RunFolder(tmp_path).metrics()) == STEPS


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize(
    "moment",
    ["during a save", "before a save", "before a step's log"],
)
@slow
def test_a_full_disk_ends_the_run_and_leaves_its_last_checkpoint(
    task, unbroken, small_disk, monkeypatch, capsys, moment
):
    from openrlhf_lapo.learner.group import Learners

    run, ballast = small_disk / "run", small_disk / "ballast"
    hook = "save" if moment == "during a save" else "learn"
    real = getattr(Learners, hook)

    def fill_first(*arguments):
        if RunFolder(run).checkpoints() and not ballast.exists():
            ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - (0 if "log" in moment else 2**20)))
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Learners, hook, fill_first)
        assert main(["train", "lapo_stage1", *toy_task.as_words(task(run))]) == 1
    assert "the disk is full" in capsys.readouterr().err.splitlines()[-1]
    assert [(one.progress.step, one.damage()) for one in RunFolder(run).checkpoints()] == [(4, None)]
    assert main(["train", "lapo_stage1", *toy_task.as_words(task(run))]) == 2
    assert "needs disk space" in capsys.readouterr().err
    ballast.unlink()
    assert_resumes(task, run, unbroken)
