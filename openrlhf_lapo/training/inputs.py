"""Gathers and checks a run's model, problems and budgets, before any GPU is taken."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.methods.base import Budget, Group
from openrlhf_lapo.methods.records import BUDGETS_FILE, BudgetTable
from openrlhf_lapo.models import Model
from openrlhf_lapo.problems.benchmarks import Item, load_benchmark
from openrlhf_lapo.problems.mix import DEFAULT_MIX, prepare_mix
from openrlhf_lapo.problems.problem import Problem
from openrlhf_lapo.problems.prompts import PromptBuilder
from openrlhf_lapo.problems.reading import load_problems
from openrlhf_lapo.sampling.base import EngineConfig, Sampling
from openrlhf_lapo.sampling.graded import Response
from openrlhf_lapo.settings import Eval, Rollout, Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    model: Model
    prompts: PromptBuilder
    problems: list[Problem]
    budgets: dict[str, Budget]
    """The table that the run starts from."""
    validation: list[Item]
    training_context: int
    """The most tokens that a prompt and its response come to, whatever budget is declared."""
    sampler_context: int
    """The same with validation."""

    @classmethod
    def gather(cls, settings: Settings) -> "Inputs":
        model = Model.find(settings.actor.model_name_or_path)
        prompts = PromptBuilder(model.tokenizer, settings.data.prompt_template)
        problems = _load_problems(settings)
        budgets = _starting_budgets(settings, model, problems) if settings.method.needs_budgets else {}
        problems, longest = _within_prompt_cap(settings, prompts, problems, budgets)
        contexts, validation = [model.require_context(longest, settings.rollout.max_new_tokens)], []
        if settings.eval.steps:
            validation = load_benchmark(settings.eval.dataset).items[: settings.eval.max_samples]
            longest = max(map(len, prompts.ids([item.question for item in validation])))
            contexts.append(model.require_context(longest, settings.eval.max_new_tokens))
        return cls(model, prompts, problems, budgets, validation, contexts[0], max(contexts))

    def engine_config(self, settings: Settings, learner_bytes: int = 0) -> EngineConfig:
        return EngineConfig.of(self.model, settings.ds.param_dtype, self.sampler_context, settings.vllm, learner_bytes)


def sampling_of(section: Rollout | Eval, probes: int = 0) -> Sampling:
    return Sampling(section.max_new_tokens, section.temperature, section.top_p, probes)


def make_group(problem: Problem, responses: Sequence[Response], budget: Budget | None, settings: Settings) -> Group:
    strict = settings.reward.truncated_is_wrong
    correct = [response.verdict.correct and not (strict and response.rollout.truncated) for response in responses]
    lengths = [response.length for response in responses]
    return Group(problem.id, np.array(lengths, dtype=float), {"correct": np.array(correct, dtype=float)}, budget)


def _load_problems(settings: Settings) -> list[Problem]:
    data = settings.data
    if Path(data.prompt_dataset) == DEFAULT_MIX and not DEFAULT_MIX.exists():
        logger.info("Building the paper's training mix in %s", DEFAULT_MIX)
        prepare_mix(DEFAULT_MIX)
    problems = load_problems(
        data.prompt_dataset,
        split=data.prompt_split,
        config=data.prompt_config,
        question_key=data.input_key,
        answer_key=data.label_key,
    )
    return problems[: data.max_samples]


def _starting_budgets(settings: Settings, model: Model, problems: list[Problem]) -> dict[str, Budget]:
    path = Path(settings.budgets.path or model.path / BUDGETS_FILE)
    name = settings.actor.model_name_or_path
    remedy = f"Measure them with `lapo budgets {shlex.quote(name)} --measure`, and pass its file as --budgets.path."
    if not settings.budgets.path and not path.exists():
        raise InputError(f"{name} came without budgets. {remedy}")
    table, cap = BudgetTable.read(path), settings.rollout.max_new_tokens
    budgets = {
        problem.id: settings.method.adopt(table.budgets[problem.id], table.statistic, cap)
        for problem in problems
        if problem.id in table.budgets
    }
    if not budgets:
        raise InputError(
            f"none of the {len(table.budgets)} budgets in {path} belongs to a problem of "
            f"{settings.data.prompt_dataset}. Pass stage 1's --data.prompt_dataset. Or: {remedy}"
        )
    solved = sum(budget.solved for budget in budgets.values())
    logger.info(
        "Budgets from %s: %d problems solved, %d unsolved, %d not seen and so unsolved",
        *(path, solved, len(budgets) - solved, len(problems) - len(budgets)),
    )
    if over := sum(budget.n > cap for budget in budgets.values()):
        logger.warning("%d budgets exceed --rollout.max_new_tokens %d, so no response can meet them", over, cap)
    return budgets


def _within_prompt_cap(
    settings: Settings, prompts: PromptBuilder, problems: list[Problem], budgets: dict[str, Budget]
) -> tuple[list[Problem], int]:
    """Cutting a prompt would remove its question or its declaration, so such problems are left out."""
    method, cap, limit = settings.method, settings.rollout.max_new_tokens, settings.max_prompt_tokens
    largest = max([cap, *(budget.n for budget in budgets.values())])
    # Digits can merge in other ways in other numbers, so the trial declaration has a digit to spare.
    widest = largest * 10 + 9
    declaration = method.declaration(Budget(widest, solved=True, lengths=(widest,)), cap)
    lengths = [len(ids) for ids in prompts.ids([problem.question for problem in problems], declaration)]
    kept = [problem for problem, length in zip(problems, lengths, strict=True) if length <= limit]
    if len(kept) < len(problems):
        message = (
            f"{len(problems) - len(kept)} of {len(problems)} prompts exceed the prompt cap of {limit} tokens "
            f"(--data.max_len minus --rollout.max_new_tokens); the longest has {max(lengths)}"
        )
        if not kept:
            raise InputError(f"{message}. Raise --data.max_len.")
        logger.warning("%s. They are left out.", message)
    return kept, max(length for length in lengths if length <= limit)
