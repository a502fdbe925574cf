"""Lets vLLM decode many tokens for each call of its scheduler.

The scheduler is Python, and takes longer for a step of 256 sequences than a GPU does with a small model. While no
prompt is read, its plan is the same at each step, so the model runner is given that plan again. A sequence that ends
within a burst is decoded to the burst's end, and the scheduler drops those tokens as it drops unused drafts.
"""

from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from openrlhf_lapo.runtime.errors import RunError

# A burst is at most this part of the longest response so far, so that little is decoded past the end of short ones.
_SHARE_OF_LENGTH = 8


class Bursts:
    """Installs itself in an engine core that has vLLM's synchronous scheduler."""

    def __init__(self, core: Any, most_steps: int) -> None:
        self._most_steps = most_steps
        self._scheduler = scheduler = core.scheduler
        executor = core.model_executor
        self._execute, self._sample = executor.execute_model, executor.sample_tokens
        self._append_one_by_one = scheduler._update_request_with_output
        executor.execute_model = self._run
        scheduler._update_request_with_output = self._append
        # Cache blocks are allotted this far ahead, and a sequence for which there are none is pre-empted as usual.
        scheduler.num_lookahead_tokens = most_steps - 1

    def _run(self, plan: Any, non_block: bool) -> Future[Any]:
        requests = [self._scheduler.requests[name] for name in plan.num_scheduled_tokens]
        steps = self._steps(plan, requests)
        if steps == 1:
            return self._execute(plan, non_block=non_block)
        outputs: list[Future[Any]] = []
        for step in range(steps):
            if step >= 2:
                # The runner's staging buffers allow two steps in flight, as under vLLM's asynchronous scheduler.
                outputs[-2].result()
            self._execute(_again(plan, step) if step else plan)
            outputs.append(self._sample(None, non_block=True))
        for request in requests:
            request.num_computed_tokens += steps - 1
        done: Future[Any] = Future()
        done.set_result(_joined([output.result() for output in outputs]))
        return done

    def _steps(self, plan: Any, requests: list[Any]) -> int:
        only_decodes = not plan.scheduled_new_reqs and plan.total_num_scheduled_tokens == len(requests)
        if not requests or not only_decodes or any(request.is_prefill_chunk for request in requests):
            return 1
        return min(
            self._most_steps,
            1 + max(request.num_output_tokens for request in requests) // _SHARE_OF_LENGTH,
            max(request.max_tokens - request.num_output_tokens for request in requests),
            self._scheduler.max_model_len - max(request.num_tokens for request in requests),
        )

    def _append(self, request: Any, tokens: list[int], **options: Any) -> tuple[list[int], bool]:
        """Returns the tokens that count, and whether the response has ended."""
        room = min(request.max_tokens - request.num_output_tokens, self._scheduler.max_model_len - request.num_tokens)
        if len(tokens) >= room or not request.sampling_params.all_stop_token_ids.isdisjoint(tokens):
            return self._append_one_by_one(request, tokens, **options)
        request.append_output_token_ids(tokens)
        return tokens, False


def _again(plan: Any, steps_later: int) -> Any:
    """The same sequences, without the plan's new blocks and finished requests, which the runner has been told."""
    empty, first = plan.make_empty(), plan.scheduled_cached_reqs
    sequences = replace(
        empty.scheduled_cached_reqs,
        req_ids=first.req_ids,
        new_block_ids=[None] * len(first.req_ids),
        num_computed_tokens=[count + steps_later for count in first.num_computed_tokens],
        num_output_tokens=[count + steps_later for count in first.num_output_tokens],
    )
    return replace(
        empty,
        scheduled_cached_reqs=sequences,
        num_scheduled_tokens=plan.num_scheduled_tokens,
        total_num_scheduled_tokens=plan.total_num_scheduled_tokens,
        num_common_prefix_blocks=plan.num_common_prefix_blocks,
    )


def _joined(outputs: list[Any]) -> Any:
    """One output that holds each sequence's tokens of all the steps."""
    first = outputs[0]
    if any(output.req_ids != first.req_ids for output in outputs):
        raise RunError("vLLM reordered its sequences between two decoding steps. Pass --vllm.burst_steps 1.")
    by_sequence = zip(*(output.sampled_token_ids for output in outputs), strict=True)
    tokens = [[token for (token,) in own] for own in by_sequence]
    logprobs = first.logprobs
    if logprobs is not None:
        # Token ids, log-probs and ranks, each with a row for a sequence.
        columns = zip(*(output.logprobs[:3] for output in outputs), strict=True)
        starts = list(range(0, len(tokens) * len(outputs) + 1, len(outputs)))
        logprobs = type(logprobs)(*(np.concatenate(np.stack(column, axis=1)) for column in columns), starts)
    return replace(first, sampled_token_ids=tokens, logprobs=logprobs)
