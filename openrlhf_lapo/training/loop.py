"""The training loop: sync, sample, grade, shape, update, save."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np

from openrlhf_lapo.cluster import get, reserve
from openrlhf_lapo.errors import InputError, RunError
from openrlhf_lapo.files import locked, write_json
from openrlhf_lapo.grading.pool import Grader
from openrlhf_lapo.methods.base import Group
from openrlhf_lapo.methods.records import BudgetTable
from openrlhf_lapo.models import ORIGIN_FILE, ORIGIN_VERSION
from openrlhf_lapo.problems.mix import mix_counts
from openrlhf_lapo.problems.problem import Problem, digest, fingerprint
from openrlhf_lapo.run_folder import Checkpoint, RunFolder
from openrlhf_lapo.sampling.base import Rollout
from openrlhf_lapo.sampling.graded import GradedSampler
from openrlhf_lapo.sampling.pool import SamplerPool
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.inputs import Inputs, make_group, sampling_of
from openrlhf_lapo.training.learners import Learners
from openrlhf_lapo.training.plan import Sample
from openrlhf_lapo.training.policy import check_supported
from openrlhf_lapo.training.reporting import Reporter, rollout_metrics, timed
from openrlhf_lapo.training.store import budget_store
from openrlhf_lapo.training.strategy import idle_bytes

logger = logging.getLogger(__name__)

_PROBES_PER_ENGINE = 2
# Every random choice follows from (seed, stream, episode or step), so a checkpoint needs no generator's state.
_PROBLEM_ORDER, _SAMPLING, _SAMPLE_ORDER, _VALIDATION = range(4)
_RECORDED_PACKAGES = {"openrlhf-lapo", "openrlhf", "torch", "deepspeed", "ray", "transformers", "vllm", "math-verify"}


def train(settings: Settings) -> Path | None:
    """Trains or resumes the run in `settings.run_dir`. Returns its model, or None if it was asked to stop early."""
    inputs = Inputs.gather(settings)
    check_supported(inputs.model.config, inputs.training_context)
    total_steps = settings.total_steps(len(inputs.problems))
    if not total_steps:
        raise InputError(
            f"{len(inputs.problems)} problems do not fill one step of --rollout.batch_size "
            f"{settings.rollout.batch_size}. Lower it, or add problems."
        )
    run = RunFolder(settings.run_dir)
    with locked(run.path):
        run.claim(_describe(settings, inputs, total_steps))
        if run.model_folder.exists():
            logger.info("The run in %s has already finished", run.path)
            return run.model_folder
        checkpoint = run.latest_checkpoint()
        done = checkpoint.state["step"] if checkpoint else 0
        last = min(total_steps, settings.stop_after_step or total_steps)
        logger.info(
            "%s: %d problems, %d steps of %d updates, in %s%s",
            *(settings.method.name, len(inputs.problems), total_steps, settings.updates_per_step, run.path),
            f", resuming after step {done}" if done else "",
        )
        if done < last:
            with ExitStack() as stack:
                Trainer.start(stack, settings, inputs, run, checkpoint).run_steps(done + 1, last)
            checkpoint = run.latest_checkpoint()
        if checkpoint is None or checkpoint.state["step"] < total_steps:
            logger.info("Stopped. The same command without --stop_after_step resumes the run.")
            return None
        run.finish(checkpoint)
        return run.model_folder


def _describe(settings: Settings, inputs: Inputs, total_steps: int) -> dict[str, Any]:
    installed = {(package.name or "").replace("_", "-"): package for package in distributions()}
    budgets = [(key, budget.n, budget.solved) for key, budget in inputs.budgets.items()]
    return {
        "settings": settings.model_dump(mode="json"),
        "base_model": inputs.model.origin["base_model"],
        "started_from_base": inputs.model.origin["method"] is None,
        "mix": mix_counts(Path(settings.data.prompt_dataset), inputs.problems),
        "problems": len(inputs.problems),
        "steps": total_steps,
        "updates": total_steps * settings.updates_per_step,
        "fingerprints": {
            "data": fingerprint(inputs.problems),
            "model": inputs.model.fingerprint(),
            "budgets": digest(repr(budgets)),
        },
        "versions": {name: installed[name].version for name in sorted(_RECORDED_PACKAGES & installed.keys())},
    }


def problems_of_step(problems: Sequence[Problem], step: int, settings: Settings) -> tuple[int, list[Problem]]:
    """The episode and the problems of a step. Steps and episodes count from 1."""
    size = settings.rollout.batch_size
    episode, batch = divmod(step - 1, len(problems) // size)
    order = np.random.default_rng([settings.train.seed, _PROBLEM_ORDER, episode]).permutation(len(problems))
    return episode + 1, [problems[index] for index in order[batch * size : (batch + 1) * size]]


def _as_sample(prompt: list[int], rollout: Rollout, advantage: float) -> Sample:
    return Sample(np.concatenate([prompt, rollout.token_ids], dtype=np.int32), len(prompt), advantage, rollout.logprobs)


@dataclass(frozen=True)
class Trainer:
    settings: Settings
    inputs: Inputs
    run: RunFolder
    sampler: GradedSampler
    learners: Learners
    store: Any
    reporter: Reporter

    @classmethod
    def start(
        cls, stack: ExitStack, settings: Settings, inputs: Inputs, run: RunFolder, checkpoint: Checkpoint | None
    ) -> "Trainer":
        """Starts the workers, which end with `stack`, and brings them to the checkpoint's state."""
        slots = stack.enter_context(reserve(settings.ranks, cpu_only=settings.device == "cpu"))
        if checkpoint and (ranks := checkpoint.state["ranks"]) != slots.count:
            raise InputError(
                f"{checkpoint.path} is sharded over {ranks} ranks and cannot resume on {slots.count}. "
                f"Pass --actor.num_gpus_per_node {ranks}."
            )
        total_steps = settings.total_steps(len(inputs.problems))
        learner_bytes = idle_bytes(inputs.model.parameter_count, slots.count, settings)
        logger.info("Starting the samplers and the learner%s", ": a few minutes" if slots.device == "cuda" else "")
        pool = SamplerPool(slots, settings.sampler, inputs.engine_config(settings, learner_bytes))
        learners = Learners(slots)
        # An engine measures free memory as it starts, so the learner loads only once the engines are asleep.
        pool.sleep()
        learners.join([inputs.model.path, run.config_file])
        learners.load(settings, inputs.model.path, total_steps)
        if checkpoint:
            learners.restore(checkpoint.state_folder)
        budgets = BudgetTable.read(checkpoint.budgets_file).budgets if checkpoint else inputs.budgets
        store = stack.enter_context(budget_store(budgets))
        sampler = GradedSampler(pool, stack.enter_context(Grader()), inputs.model.tokenizer)
        run.rewind(checkpoint.state["step"] if checkpoint else 0)
        reporter = stack.enter_context(closing(Reporter(settings, run, total_steps)))
        return cls(settings, inputs, run, sampler, learners, store, reporter)

    def run_steps(self, first: int, last: int) -> None:
        for step in range(first, last + 1):
            metrics: dict[str, Any] = {"step": step}
            with timed(metrics, "step"):
                groups, example = self._step(step, metrics)
            every = self.settings.eval.steps
            if every and (step % every == 0 or step == self.settings.total_steps(len(self.inputs.problems))):
                with timed(metrics, "eval"):
                    metrics |= self._validate()
            self.run.record_step(metrics, groups, example)
            self.reporter.report(metrics)
            if step % self.settings.ckpt.save_steps == 0 or step == last:
                self._save(step)

    def _step(self, step: int, metrics: dict[str, Any]) -> tuple[list[Group], dict[str, Any]]:
        """Fills `metrics`. Returns the groups, and the first one's text as an example."""
        settings, method, cap = self.settings, self.settings.method, self.settings.rollout.max_new_tokens
        metrics["episode"], problems = problems_of_step(self.inputs.problems, step, settings)
        budgets = get(self.store.lookup.remote([problem.id for problem in problems]))
        texts = [
            self.inputs.prompts.text(problem.question, method.declaration(budget, cap))
            for problem, budget in zip(problems, budgets, strict=True)
        ]
        prompts = self.inputs.prompts.encode(texts)

        with timed(metrics, "sync"):
            self.sampler.pool.wake(self.learners.export_weights())
        with timed(metrics, "sample"):
            golds, seed = [problem.answer for problem in problems], [settings.train.seed, _SAMPLING, step]
            sampling = sampling_of(settings.rollout, _PROBES_PER_ENGINE)
            responses = self.sampler.sample(golds, prompts, settings.rollout.n_samples_per_prompt, sampling, seed)
        with timed(metrics, "sleep"):
            self.sampler.pool.sleep()

        groups = [make_group(*parts, settings) for parts in zip(problems, responses, budgets, strict=True)]
        outcomes = method.apply(groups, cap)
        changed = {group.id: outcome.budget for group, outcome in zip(groups, outcomes, strict=True) if outcome.budget}
        metrics |= rollout_metrics([response for group in responses for response in group], groups, outcomes)
        metrics |= {f"budget/{name}": value for name, value in get(self.store.update.remote(changed)).items()}

        samples = [
            _as_sample(prompt, response.rollout, advantage)
            for prompt, group, outcome in zip(prompts, responses, outcomes, strict=True)
            for response, advantage in zip(group, outcome.advantages.tolist(), strict=True)
        ]
        order = np.random.default_rng([settings.train.seed, _SAMPLE_ORDER, step]).permutation(len(samples))
        metrics |= self.learners.learn([samples[index] for index in order])
        self._check_gap(metrics["logprob_gap_worst"])
        example = {"id": problems[0].id, "gold": problems[0].answer, "prompt": texts[0]}
        return groups, example | {"responses": [response.text for response in responses[0]]}

    def _validate(self) -> dict[str, float]:
        """From the prompt without a declaration, and with the same seeds each time, so that curves are less noisy."""
        items, options = self.inputs.validation, self.settings.eval
        golds, prompts = [item.gold for item in items], self.inputs.prompts.ids([item.question for item in items])
        seed = [self.settings.train.seed, _VALIDATION]
        self.sampler.pool.wake(self.learners.export_weights())
        groups = self.sampler.sample(golds, prompts, options.n_samples_per_prompt, sampling_of(options), seed)
        self.sampler.pool.sleep()
        rows = [(100 * r.verdict.correct, r.length, 100 * r.rollout.truncated) for group in groups for r in group]
        pass1, tokens, truncated = np.mean(rows, axis=0).tolist()
        logger.info("Validation on %s: pass@1 %.1f%%, %.0f tokens", options.dataset, pass1, tokens)
        return {"eval/pass1": pass1, "eval/tokens": tokens, "eval/truncated": truncated}

    def _check_gap(self, gap: float) -> None:
        # vLLM may report log-probs within the nucleus, which are higher by up to log(1 / top_p).
        if not gap <= self.settings.train.max_logprob_gap - math.log(self.settings.rollout.top_p):
            raise RunError(
                f"the sampler's log-probs of a response differ from the learner's by {gap:.3f} a token, so they are "
                "not running the same model, and this step was not saved. Try --vllm.enforce_eager or "
                "--ds.use_liger_kernel false to find the cause, or raise --train.max_logprob_gap."
            )

    def _save(self, step: int) -> None:
        timing: dict[str, float] = {}
        ranks, keep = len(self.learners.actors), self.settings.ckpt.max_num
        with timed(timing, "save"), self.run.new_checkpoint(step, ranks, keep) as checkpoint:
            self.learners.save(checkpoint.state_folder, checkpoint.model_folder)
            BudgetTable.made_by(self.settings.method, get(self.store.snapshot.remote())).write(checkpoint.budgets_file)
            origin = self.inputs.model.origin | {"method": self.settings.method.name, "step": step}
            write_json(checkpoint.model_folder / ORIGIN_FILE, {"version": ORIGIN_VERSION, **origin})
        logger.info("Saved step %d in %.1f s", step, timing["time/save"])
