"""Measures budgets for a model that came without them."""

from tqdm import tqdm

from openrlhf_lapo.cluster import reserve
from openrlhf_lapo.grading.pool import Grader
from openrlhf_lapo.methods.lapo import Discovery
from openrlhf_lapo.methods.records import BudgetTable
from openrlhf_lapo.sampling.graded import GradedSampler
from openrlhf_lapo.sampling.pool import SamplerPool
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.inputs import Inputs, make_group, sampling_of

# Enough to keep the engines full, and few enough for their responses to fit in memory.
_PROBLEMS_AT_ONCE = 1024


def measure_budgets(settings: Settings) -> BudgetTable:
    """The table that one episode of Discovery would leave if it did not train."""
    method, rollout = Discovery(statistic=getattr(settings.method, "statistic", "median")), settings.rollout
    inputs, budgets = Inputs.gather(settings.model_copy(update={"method": method})), {}
    with (
        reserve(settings.ranks, cpu_only=settings.device == "cpu") as slots,
        Grader() as grader,
        tqdm(desc="Sampling", total=len(inputs.problems), unit=" problems") as progress,
    ):
        pool = SamplerPool(slots, settings.sampler, inputs.engine_config(settings))
        sampler = GradedSampler(pool, grader, inputs.model.tokenizer)
        for start in range(0, len(inputs.problems), _PROBLEMS_AT_ONCE):
            problems = inputs.problems[start : start + _PROBLEMS_AT_ONCE]
            golds, prompts = [p.answer for p in problems], inputs.prompts.ids([p.question for p in problems])
            seed = [settings.train.seed, start]
            groups = sampler.sample(golds, prompts, rollout.n_samples_per_prompt, sampling_of(rollout), seed)
            for problem, responses in zip(problems, groups, strict=True):
                group = make_group(problem, responses, None, settings)
                budgets[problem.id] = method.next_budget(group, rollout.max_new_tokens)
            progress.update(len(problems))
    return BudgetTable.made_by(method, budgets)
