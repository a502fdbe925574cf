"""Stops a run that would go on to no purpose."""

import logging
import math
from collections.abc import Sequence

from openrlhf_lapo.config.settings import Settings
from openrlhf_lapo.runtime.errors import RunError
from openrlhf_lapo.training.batches import Batch
from openrlhf_lapo.training.metrics import Metrics

logger = logging.getLogger(__name__)

# A run this short only tries out the machine, often with random weights, and its model is needed to try stage 2.
_TRIAL_STEPS = 2
_SHOWN_CHARS = 300


def require_the_same_model(settings: Settings, metrics: Metrics) -> None:
    gap = metrics.get("logprob_gap_worst", 0)
    # The engines report log-probs within the nucleus, which are higher by up to log(1 / top_p).
    if not gap <= settings.train.max_logprob_gap - math.log(settings.rollout.top_p):
        raise RunError(
            f"an engine's log-probs differ from the learner's by {gap:.3f} a token, so they are "
            "not running the same model, and this step was not saved. Try --vllm.sync_with_ray, "
            "--vllm.burst_steps 1, --vllm.enforce_eager or --ds.use_liger_kernel false to find the cause, "
            "or raise --train.max_logprob_gap."
        )


def require_an_advantage(settings: Settings, history: Sequence[Metrics], total_steps: int, batch: Batch) -> None:
    """Stops a run in which no group has ever had one. `history` ends with the step that `batch` belongs to."""
    patience = settings.train.max_tied_steps
    if not patience or any(line.get("tied_groups", 0) < 1 for line in history):
        return
    steps = len(history)
    if steps < min(patience, total_steps):
        return
    response = batch.trained[0].responses[0]
    message = (
        f"no group has had an advantage in {steps} step(s), so the model is learning nothing. "
        f"{_cause(settings, batch)}\n"
        f"  A prompt ends with: {response.prompt[-_SHOWN_CHARS:]!r}\n"
        f"  Its response ends with: {response.text[-_SHOWN_CHARS:]!r}\n"
        f"  Its answer is: {response.problem.answer[:_SHOWN_CHARS]!r}"
    )
    if total_steps <= _TRIAL_STEPS < patience:
        logger.warning("This trial ran to its end, but %s", message)
        return
    raise RunError(
        f"{message}\nFix the cause and start again in a new --run_dir. To go on as it is, raise or clear "
        "--train.max_tied_steps"
    )


def _cause(settings: Settings, batch: Batch) -> str:
    responses = [response for one in batch.sampled for response in one.responses]
    if all(response.correct for response in responses):
        return f"Every response is right, and {settings.method.name} does not rank them. Use harder problems."
    if sum(bool(response.truncated) for response in responses) > len(responses) / 2:
        return (
            f"Most responses were cut off at {settings.rollout.max_new_tokens} tokens. Check that "
            "--data.prompt_template suits the model, or raise --rollout.max_new_tokens and --data.max_len."
        )
    is_math = settings.reward.channels["correct"] == "math"
    if is_math and sum(response.scores["correct"].answer is None for response in responses) > len(responses) / 2:
        return (
            "Most responses hold no answer in the form that the grader reads. Check that --data.prompt_template "
            "suits the model and asks for that form, or name another reward with --reward.channels.correct."
        )
    if all(len({response.text for response in one.responses}) == 1 for one in batch.sampled):
        return "Each group's responses are the same text. Raise --rollout.temperature."
    return (
        "The responses of each group all get the same reward. Check the answers' column and the reward, or use "
        "problems that the model solves some of the time."
    )
