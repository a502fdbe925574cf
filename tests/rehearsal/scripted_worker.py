"""vLLM's GPU worker, with its real sleep, wake and reload, around tensors on the host. Decoding follows a script.

A request's seed is the length that its response will have. Each token, and its log-prob, tells its position.
"""

from types import SimpleNamespace

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader import get_model_loader
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

# So few that sequences are pre-empted.
BLOCKS = 1000


def word_at(position):
    return 10 + position % 100


class ForgetfulSleep:
    """Sleep frees the weights' memory, so whatever is not written again after it is lost."""

    def __init__(self, worker):
        self._worker = worker

    def suspend(self, level):
        model = self._worker.model_runner.model
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.data.fill_(float("nan"))

    def resume(self, tags):
        pass


class ScriptedWorker(Worker):
    def init_device(self):
        alone = SimpleNamespace(
            is_first_rank=True, is_last_rank=True, world_size=1, rank_in_group=0, rank=0, local_rank=0
        )
        for group in ("_TP", "_PP", "_DP", "_DCP", "_WORLD", "_PCP"):
            setattr(parallel_state, group, alone)
        self.device = torch.device("cpu")
        self._sleep_mode_backend = ForgetfulSleep(self)
        self._requests = {}
        self.steps = self.preemptions = 0

    def load_model(self, **_):
        config = self.vllm_config
        config.load_config.device = "cpu"
        self.model_runner = runner = GPUModelRunner.__new__(GPUModelRunner)
        vars(runner).update(vllm_config=config, model_config=config.model_config, load_config=config.load_config)
        vars(runner).update(dict.fromkeys(("lora_config", "speculator", "encoder_cache", "pooling_runner")))
        with set_current_vllm_config(config):
            loader = get_model_loader(config.load_config)
            runner.model = loader.load_model(vllm_config=config, model_config=config.model_config)

    def get_supported_tasks(self):
        return ("generate",)

    def determine_available_memory(self):
        return BLOCKS * sum(spec.page_size_bytes for spec in self.get_kv_cache_spec().values())

    def initialize_from_config(self, config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def execute_model(self, scheduled):
        self.preemptions += len(scheduled.preempted_req_ids or ())
        for new in scheduled.scheduled_new_reqs:
            self._requests[new.req_id] = SimpleNamespace(
                computed=new.num_computed_tokens,
                known=len(new.prefill_token_ids),
                last=len(new.prompt_token_ids) + new.sampling_params.seed - 1,
                wants_logprobs=new.sampling_params.logprobs is not None,
                blocks=list(new.block_ids[0]),
            )
        cached = scheduled.scheduled_cached_reqs
        for name, computed, blocks in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            assert computed == self._requests[name].computed
            self._requests[name].blocks += blocks[0] if blocks else []
        self._scheduled = scheduled.num_scheduled_tokens
        return None if scheduled.total_num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, _):
        self.steps += 1
        end = self.model_config.hf_config.eos_token_id
        requests = [self._requests[name] for name in self._scheduled]
        tokens, written = [], set()
        for request, count in zip(requests, self._scheduled.values(), strict=True):
            request.computed += count
            assert request.computed < self.model_config.max_model_len
            written.add(request.blocks[(request.computed - 1) // self.cache_config.block_size])
            token = end if request.computed == request.last else word_at(request.computed)
            tokens.append([] if request.computed < request.known else [token])
        assert len(written) == len(requests), "two sequences write to one block"
        logprobs = None
        if any(request.wants_logprobs for request in requests):
            values = np.array([[-request.computed] for request in requests], np.float32)
            logprobs = LogprobsLists(np.array([one or [0] for one in tokens]), values, np.ones(len(tokens), int))
        names = list(self._scheduled)
        return ModelRunnerOutput(names, {name: row for row, name in enumerate(names)}, tokens, logprobs)
