"""Sampling without training: to measure budgets, or to score a model."""

from collections.abc import Iterator

from tqdm import tqdm

from openrlhf_lapo.cluster import reserve
from openrlhf_lapo.grading.pool import Grader
from openrlhf_lapo.methods.base import Group
from openrlhf_lapo.methods.lapo import Discovery
from openrlhf_lapo.methods.records import BudgetTable
from openrlhf_lapo.sampling.graded import GradedSampler
from openrlhf_lapo.sampling.pool import SamplerPool
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.inputs import Inputs, make_group

# Enough to keep the engines full, and few enough for their responses to fit in memory.
_PROBLEMS_AT_ONCE = 512


def sample_groups(settings: Settings) -> Iterator[Group]:
    """One graded group for each problem, from the prompt without a declaration."""
    inputs = Inputs.gather(settings)
    with (
        reserve(settings.ranks, cpu_only=settings.device == "cpu") as slots,
        Grader() as grader,
        tqdm(desc="Sampling", total=len(inputs.problems), unit=" problems") as progress,
    ):
        pool = SamplerPool(slots, settings.sampler, inputs.engine_config(settings))
        sampler = GradedSampler(pool, grader, inputs.model.tokenizer)
        for start in range(0, len(inputs.problems), _PROBLEMS_AT_ONCE):
            problems = inputs.problems[start : start + _PROBLEMS_AT_ONCE]
            prompts = inputs.prompts.encode([inputs.prompts.text(problem.question) for problem in problems])
            size, seed = settings.rollout.n_samples_per_prompt, [settings.train.seed, start]
            for problem, responses in zip(problems, sampler.sample(problems, prompts, size, seed), strict=True):
                yield make_group(problem, responses, None, settings)
            progress.update(len(problems))


def measure_budgets(settings: Settings) -> BudgetTable:
    """The table that one episode of Discovery would leave if it did not train."""
    method = Discovery(statistic=getattr(settings.method, "statistic", "median"))
    groups = sample_groups(settings.model_copy(update={"method": method}))
    cap = settings.rollout.max_new_tokens
    return BudgetTable.made_by(method, {group.id: method.next_budget(group, cap) for group in groups})
