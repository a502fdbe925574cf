"""Measures budgets for a model that came without them."""

from contextlib import ExitStack

from tqdm import tqdm

from openrlhf_lapo.cluster import reserve
from openrlhf_lapo.errors import InputError
from openrlhf_lapo.methods.lapo import Discovery
from openrlhf_lapo.methods.records import BudgetTable
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.inputs import Inputs
from openrlhf_lapo.training.rollouts import Rollouts, Task

# Enough to keep the engines full, and few enough for their responses to fit in memory.
_PROBLEMS_AT_ONCE = 1024


def measure_budgets(settings: Settings) -> BudgetTable:
    """The table that one episode of Discovery would leave if it did not train."""
    method, rollout = Discovery(statistic=getattr(settings.method, "statistic", "median")), settings.rollout
    inputs, budgets = Inputs(settings.model_copy(update={"method": method})), {}
    if inputs.reward_models:
        raise InputError("budgets are lengths of right answers, which a reward model does not tell. Leave it out.")
    problems = inputs.problems
    with ExitStack() as stack:
        slots = stack.enter_context(reserve(settings.ranks, cpu_only=settings.device == "cpu"))
        rollouts = Rollouts(stack, inputs, slots)
        progress = stack.enter_context(tqdm(desc="Sampling", total=len(problems), unit=" problems"))
        for start in range(0, len(problems), _PROBLEMS_AT_ONCE):
            tasks = [Task(problem) for problem in problems[start : start + _PROBLEMS_AT_ONCE]]
            for sampled in rollouts.score(tasks, rollouts.sample(tasks, rollout, [settings.train.seed, start]))[0]:
                if objection := method.objection(sampled.group):
                    raise InputError(f"{objection}.")
                budgets[sampled.group.id] = method.next_budget(sampled.group, rollout.max_new_tokens)
            progress.update(len(tasks))
    return BudgetTable(budgets, method.statistic)
