"""The training loop: sync, sample, grade, shape, update, save."""

import copy
import gc
import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import numpy as np

from openrlhf_lapo.checkpoints import Checkpoint, Progress
from openrlhf_lapo.cluster import reserve
from openrlhf_lapo.errors import InputError, RunError
from openrlhf_lapo.files import write_json, write_text
from openrlhf_lapo.machine import free_disk_bytes
from openrlhf_lapo.methods.base import Outcome
from openrlhf_lapo.methods.compliance import steps_to_compliance
from openrlhf_lapo.methods.records import BudgetTable
from openrlhf_lapo.models import ORIGIN_FILE, ORIGIN_VERSION
from openrlhf_lapo.problems.problem import Problem
from openrlhf_lapo.run_folder import RunFolder
from openrlhf_lapo.settings import Eval, Rollout, Settings
from openrlhf_lapo.training.inputs import Inputs
from openrlhf_lapo.training.learners import Learners
from openrlhf_lapo.training.memory import Needs
from openrlhf_lapo.training.metrics import outcome_metrics, rollout_metrics, timed, validation_metrics
from openrlhf_lapo.training.plan import Sample
from openrlhf_lapo.training.reporting import Reporter
from openrlhf_lapo.training.rollouts import Rollouts, Sampled, Task
from openrlhf_lapo.training.store import budget_store
from openrlhf_lapo.watch import forget_actors, get, interruptible, stop_requests, watch

logger = logging.getLogger(__name__)

_PROBES_PER_ENGINE = 2
# Every random choice follows from (seed, stream, episode or step), so a checkpoint needs no generator's state.
_PROBLEM_ORDER, _SAMPLING, _SAMPLE_ORDER, _VALIDATION = range(4)

Metrics = dict[str, Any]


def problems_of_draw(problems: Sequence[Problem], draw: int, settings: Settings) -> tuple[int, list[Problem]]:
    """The episode and the problems of a draw. Both count from 1, and without group filtering each step is one draw."""
    size = settings.problems_per_draw
    episode, batch = divmod(draw - 1, len(problems) // size)
    order = np.random.default_rng([settings.train.seed, _PROBLEM_ORDER, episode]).permutation(len(problems))
    return episode + 1, [problems[index] for index in order[batch * size : (batch + 1) * size]]


def lacks_validation(inputs: Inputs, run: RunFolder, step: int) -> bool:
    every = inputs.settings.eval.steps
    if not (step and every and (step % every == 0 or step == inputs.total_steps)):
        return False
    return any(line["step"] == step and "eval/tokens" not in line for line in run.metrics())


class Trainer:
    def __init__(self, stack: ExitStack, inputs: Inputs, run: RunFolder, checkpoint: Checkpoint | None) -> None:
        """Starts the workers, which end with `stack`, and brings them to the checkpoint's state."""
        self.inputs, self.run = inputs, run
        self.settings = settings = inputs.settings
        self.progress = checkpoint.progress if checkpoint else Progress()
        self._unsaved = False
        """Whether the learner and the store stand at the end of a logged step that no checkpoint holds."""
        slots = stack.enter_context(reserve(settings.ranks, cpu_only=settings.device == "cpu"))
        if checkpoint and (ranks := checkpoint.state["ranks"]) != slots.count:
            raise InputError(
                f"{checkpoint.path} is sharded over {ranks} ranks and cannot resume on {slots.count}. "
                f"Pass --actor.num_gpus_per_node {ranks}."
            )
        self._needs = Needs(settings, inputs.model, slots.count)
        logger.info("Starting the samplers and the learner%s", ": a few minutes" if slots.device == "cuda" else "")
        stack.enter_context(stop_requests())
        with interruptible():
            self.rollouts = Rollouts(stack, inputs, slots, self._needs.idle)
            self.learners = slots.once("learners", lambda: Learners(slots))
            watch("learner rank", self.learners.actors)
            # An engine measures free memory as it starts, so the learner loads only once the engines are asleep.
            self.rollouts.pool.sleep()
            self.learners.join([inputs.model.path, run.config_file])
            self.learners.load(settings, inputs.model.path, inputs.total_steps)
            if checkpoint:
                self.learners.restore(checkpoint.state_folder)
        budgets = BudgetTable.read(checkpoint.budgets_file).budgets if checkpoint else inputs.budgets
        self.store = budget_store(budgets)
        run.rewind(self.progress.step)
        self._within_limit = [1 - line.get("exceed", 1) for line in run.metrics()]
        self.reporter = stack.enter_context(closing(Reporter(settings, run, inputs.total_steps)))
        # Otherwise each large table or batch sets off several collections of the libraries' million objects.
        gc.freeze()
        stack.callback(gc.unfreeze)

    def run_until(self, last: int) -> None:
        try:
            self._validate_if_due()
            while self.progress.step < last:
                self._step()
                if self.progress.step % self.settings.ckpt.save_steps == 0 or self.progress.step == last:
                    self._save()
                self._validate_if_due()
        except Exception as error:
            if self._unsaved:
                self._save_before_stopping(error)
            raise

    def _step(self) -> None:
        settings, method, cap = self.settings, self.settings.method, self.settings.rollout.max_new_tokens
        step, memory = self.progress.step + 1, copy.deepcopy(self.progress.memory)
        metrics: Metrics = {"step": step}
        with timed(metrics, "step"):
            with interruptible():
                sampled, batch, draws = self._roll_out(metrics)
            groups = [one.group for one in batch]
            outcomes, own_metrics = method.step(groups, cap, memory)
            metrics |= rollout_metrics(sampled, settings) | outcome_metrics(outcomes) | own_metrics
            budgets = {one.group.id: new for one in sampled if (new := method.next_budget(one.group, cap))}
            samples, lessons = self._samples(batch, outcomes, step), self._lessons(batch)

            # Nothing has changed so far. From here until the step is logged, the state is no step's.
            self._unsaved = False
            metrics |= self.learners.learn(samples, lessons)
            self._check_gap(metrics.get("logprob_gap_worst", 0))
            metrics |= {f"budget/{name}": value for name, value in get(self.store.update.remote(budgets)).items()}
        self._within_limit.append(1 - metrics["exceed"])
        if compliant := steps_to_compliance(self._within_limit, settings.reward.compliance):
            metrics["steps_to_compliance"] = compliant
        first = batch[0].attempts[0]
        example = {"id": first.problem.id, "gold": first.problem.answer, "prompt": first.prompt}
        self.run.record_step(metrics, groups, example | {"responses": [a.response.text for a in batch[0].attempts]})
        self.progress, self._unsaved = Progress(step, draws, memory), True
        self.reporter.report(metrics)

    def _roll_out(self, metrics: Metrics) -> tuple[list[Sampled], list[Sampled], int]:
        """Returns all groups that were sampled, those to train on, and the number of the last draw."""
        settings, method, rollout = self.settings, self.settings.method, self.settings.rollout
        cap, size = rollout.max_new_tokens, rollout.batch_size
        kept: list[Sampled] = []
        dropped: list[Sampled] = []
        for draw in range(self.progress.draws + 1, self.progress.draws + rollout.max_draws + 1):
            metrics["episode"], problems = problems_of_draw(self.inputs.problems, draw, settings)
            stored = get(self.store.lookup.remote([problem.id for problem in problems]))
            budgets = [budget or method.first_budget(p.id, cap) for p, budget in zip(problems, stored, strict=True)]
            tasks = [
                Task(p, budget, method.declaration(budget, cap)) for p, budget in zip(problems, budgets, strict=True)
            ]
            sampled, extras = self._sample(tasks, rollout, [_SAMPLING, draw], _PROBES_PER_ENGINE, metrics)
            for one in sampled:
                if objection := method.objection(one.group):
                    raise RunError(objection)
                (dropped if rollout.filter_groups_from and method.is_tied(one.group, cap) else kept).append(one)
            if len(kept) >= size:
                break
        else:
            logger.warning("Only %d of %d groups have unequal rewards", len(kept), len(kept) + len(dropped))
        if rollout.filter_groups_from:
            metrics |= {"filter/draws": draw - self.progress.draws, "filter/kept": len(kept) / len(kept + dropped)}
        metrics |= extras
        return kept + dropped, (kept + dropped)[:size], draw

    def _sample(
        self, tasks: Sequence[Task], options: Rollout | Eval, stream: list[int], probes: int, times: Metrics
    ) -> tuple[list[Sampled], dict[str, float]]:
        with timed(times, "sync"):
            self.rollouts.pool.wake(self.learners.export_weights())
        with timed(times, "sample"):
            attempts = self.rollouts.sample(tasks, options, [self.settings.train.seed, *stream], probes)
        with timed(times, "sleep"):
            self.rollouts.pool.sleep()
        with timed(times, "reward"):
            return self.rollouts.score(tasks, attempts)

    def _samples(self, batch: Sequence[Sampled], outcomes: Sequence[Outcome], step: int) -> list[Sample]:
        samples = [
            Sample.of(
                attempt.prompt_ids, attempt.response.rollout.token_ids, advantage, attempt.response.rollout.logprobs
            )
            for one, outcome in zip(batch, outcomes, strict=True)
            for attempt, advantage in zip(one.attempts, outcome.advantages.tolist(), strict=True)
        ]
        if not all(math.isfinite(sample.advantage) for sample in samples):
            raise RunError(f"{self.settings.method.name} gave an advantage that is not finite")
        order = np.random.default_rng([self.settings.train.seed, _SAMPLE_ORDER, step]).permutation(len(samples))
        return [samples[index] for index in order]

    def _lessons(self, batch: Sequence[Sampled]) -> list[Sample]:
        builder, lessons = self.inputs.prompts, []
        for one in batch:
            if lesson := self.settings.method.lesson(one.group, self.settings.rollout.max_new_tokens):
                problem, (declaration, advantage) = one.attempts[0].problem, lesson
                plain, declared = (builder.text(problem.question, d, problem.messages) for d in (None, declaration))
                # Encoded apart, since at inference the model goes on from the plain prompt's ids.
                prompt, sentence = builder.encode([plain, declared.removeprefix(plain)])
                lessons.append(Sample.of(prompt, sentence, advantage, taught=True))
        return lessons

    def _validate_if_due(self) -> None:
        """Without a budget in the prompt, and with the same seeds each time, so that curves are less noisy."""
        step = self.progress.step
        if not lacks_validation(self.inputs, self.run, step):
            return
        metrics: Metrics = {}
        tasks = [Task(problem, None, self.inputs.validation_declaration) for problem in self.inputs.validation]
        with timed(metrics, "eval"), interruptible():
            metrics |= validation_metrics(*self._sample(tasks, self.settings.eval, [_VALIDATION], 0, {}), self.settings)
        self.run.amend_step(step, metrics)
        self.reporter.report_validation(step, metrics)

    def _check_gap(self, gap: float) -> None:
        # vLLM may report log-probs within the nucleus, which are higher by up to log(1 / top_p).
        if not gap <= self.settings.train.max_logprob_gap - math.log(self.settings.rollout.top_p):
            raise RunError(
                f"the sampler's log-probs of a response differ from the learner's by {gap:.3f} a token, so they are "
                "not running the same model, and this step was not saved. Try --vllm.sync_with_ray, "
                "--vllm.enforce_eager or --ds.use_liger_kernel false to find the cause, or raise "
                "--train.max_logprob_gap."
            )

    def _save(self) -> None:
        self._unsaved = False
        method, step, timing = self.settings.method, self.progress.step, dict[str, float]()
        self._require_room()
        budgets = get(self.store.snapshot.remote(getattr(method, "statistic", None)))
        request = method.evaluation_request(self.settings.rollout.max_new_tokens)
        origin = {"base_model": self.inputs.model.origin["base_model"], "method": method.name, "step": step}
        origin |= {"prompt": asdict(request)} if request else {}
        ranks, keep = len(self.learners.actors), self.settings.ckpt.max_num
        with timed(timing, "save"), self.run.new_checkpoint(self.progress, ranks, keep) as checkpoint:
            try:
                self.learners.save(checkpoint.state_folder, checkpoint.model_folder)
            except RunError:
                # PyTorch's own error does not say so.
                self._require_room(share=0.01)
                raise
            write_text(checkpoint.budgets_file, budgets)
            write_json(checkpoint.model_folder / ORIGIN_FILE, {"version": ORIGIN_VERSION, **origin})
        logger.info("Saved step %d in %.1f s", step, timing["time/save"])

    def _require_room(self, share: float = 1) -> None:
        if (free := free_disk_bytes(self.run.path)) < share * self._needs.checkpoint:
            raise RunError(
                f"the disk is full: {self.run.path} has {free / 1e9:.3g} GB free, and a checkpoint "
                f"needs {self._needs.checkpoint / 1e9:.3g}. Free some space"
            )

    def _save_before_stopping(self, cause: Exception) -> None:
        """A dead sampler or a failed reward does not stand in the way of a save."""
        logger.warning("Saving step %d before stopping (%s)", self.progress.step, cause)
        forget_actors()
        try:
            get(self.learners.async_run_method("__ray_ready__"))
            self._save()
        except (RunError, OSError):
            logger.warning("That step could not be saved")
