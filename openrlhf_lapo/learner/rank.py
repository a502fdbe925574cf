"""One rank of the learner: the policy, its KL reference, and GRPO's update."""

import gc
import logging
import pickle
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from openrlhf_lapo.config.settings import Settings
from openrlhf_lapo.learner import lora, passes
from openrlhf_lapo.learner.loss import UpdateSize, grpo_loss
from openrlhf_lapo.learner.own_loss import OwnLoss, loss_file
from openrlhf_lapo.learner.plan import Pack, Sample, TokenValues, Update
from openrlhf_lapo.learner.policy import PackedActor, PackedBatch
from openrlhf_lapo.learner.resharding import load_resharded
from openrlhf_lapo.learner.results import RankResult, Scores, UpdateResult
from openrlhf_lapo.learner.strategy import Strategy
from openrlhf_lapo.learner.upstream import BaseModelActor
from openrlhf_lapo.learner.weights import CopiedWeights, SharedWeights
from openrlhf_lapo.rollouts.base import DTYPES, Weights
from openrlhf_lapo.runs.models import ADAPTER_FOLDER, TokenizerFiles
from openrlhf_lapo.runtime import patches
from openrlhf_lapo.runtime.cluster import enter_slot
from openrlhf_lapo.runtime.errors import InputError
from openrlhf_lapo.runtime.machine import gpus, require_shareable

# Long enough for a checkpoint on a slow file system. A rank that dies is noticed at once, through Ray.
_TIMEOUT = timedelta(minutes=30)
# Run with weight 0 in place of an empty pack.
_FILLER = [Sample(np.zeros(2, dtype=np.int32), prompt_length=1, advantage=0.0)]


class Learner(BaseModelActor):
    def _get_free_port(self) -> int:
        # Keeping the socket leaves no gap in which the port can be taken, and torch would listen on every interface.
        family = socket.AF_INET6 if ":" in self._master_addr else socket.AF_INET
        self._listener = socket.create_server((self._master_addr, 0), family=family)
        return self._listener.getsockname()[1]

    def join(self, device: str, paths: list[Path]) -> None:
        """Starts the process group. `paths` are those that this rank's node has to see."""
        if device == "cuda":
            require_shareable(gpus())
        enter_slot("learner", self._rank, device, paths)
        if dist.is_initialized():
            return
        # The libraries' million objects would make each collection take half a second.
        gc.freeze()
        for logger in (logging.getLogger(), deepspeed.utils.logger):
            logger.setLevel(logging.WARNING)
        self.device = device
        if device == "cpu":
            patches.train_on_cpu()
            backend, device_id = "gloo", None
        else:
            patches.accept_gpus_named_by_uuid()
            # Ray shows each rank only its own GPU.
            backend, device_id = "nccl", torch.device("cuda", 0)
            torch.cuda.set_device(device_id)
        rank, size = self._rank, self._world_size
        listener = self._listener.detach() if rank == 0 else None
        store = dist.TCPStore(
            self._master_addr, self._master_port, size, rank == 0, _TIMEOUT, master_listen_fd=listener
        )
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT, device_id=device_id)
        deepspeed.init_distributed(backend, timeout=_TIMEOUT)

    def init_model_from_pretrained(self, settings: Settings, path: Path, total_updates: int) -> None:
        self._unload()
        self.settings, self._source = settings, path
        if self.device == "cpu" and settings.ds.param_dtype == "bf16":
            patches.multiply_bf16_in_fp32()
        self.strategy = Strategy(settings, self._world_size)
        actor = settings.actor
        self._own_loss = OwnLoss(loss_file(actor.policy_loss_type)) if actor.has_own_loss else None
        policy = self._load(path)
        if settings.ds.lora.rank:
            lora.add_adapters(policy.model, settings.ds.lora, settings.train.seed)
        policy.train()
        if actor.gradient_checkpointing_enable:
            policy.gradient_checkpointing_enable()
        optimizer = actor.model_dump() | {"optim": "adam", "scheduler_steps": total_updates}
        self.policy, _, self.scheduler = self.strategy.prepare((policy, optimizer))
        self.reference = self.strategy.prepare(self._load(path)).eval() if settings.loads_a_reference else None

    def _unload(self) -> None:
        """DeepSpeed's hooks would keep an earlier run's models alive."""
        for name in ("policy", "reference"):
            if getattr(self, name, None):
                getattr(self, name).model.destroy()
                delattr(self, name)
        gc.collect()

    def _load(self, path: Path) -> PackedActor:
        ds = self.settings.ds
        use_liger = ds.use_liger_kernel and self.device == "cuda"
        return PackedActor(path, DTYPES[ds.param_dtype], self.settings.rollout.temperature, use_liger=use_liger)

    def score(self, policy_packs: list[Pack], reference_packs: list[Pack]) -> Scores:
        """Log-probs from before a step's first update."""
        started = time.perf_counter()
        self.policy.eval()
        old = self._logprobs(self.policy, policy_packs)
        scored = time.perf_counter()
        with lora.adapters_off(self.policy) if self.settings.ds.lora.rank else nullcontext():
            reference = self._logprobs(self.reference or self.policy, reference_packs)
        self.policy.train()
        costs = {"time/old_logprobs": scored - started, "time/reference": time.perf_counter() - scored}
        return Scores(old, reference, costs)

    @torch.no_grad()
    def _logprobs(self, model: PackedActor, packs: list[Pack]) -> list[TokenValues]:
        logprobs: list[Tensor] = []
        for pack in packs:
            batch = PackedBatch(pack or _FILLER, self.device)
            logprobs += model(batch).split(batch.response_lengths)[: len(pack)]
        return passes.on_host(logprobs)

    def learn(self, updates: list[Update]) -> RankResult:
        """Runs one rollout step's updates."""
        started = time.perf_counter()
        first_seen: dict[Sample, Tensor] = {}
        results = [self._update(update, first_seen) for update in updates * self.settings.train.max_epochs]
        first = passes.on_host([first_seen[sample] for sample in updates[0].unscored])
        self._synchronize()
        costs = {"time/update": time.perf_counter() - started}
        if self.device == "cuda":
            costs["learner_peak_gib"] = torch.cuda.max_memory_reserved() / 2**30
            costs["learner_live_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return RankResult(results, first, costs)

    def _update(self, update: Update, first_seen: dict[Sample, Tensor]) -> UpdateResult | None:
        """One optimiser step. Returns None, and changes nothing, if the gradient is not finite."""
        engine = self.policy.model
        if self.settings.ds.lora.dropout:
            # A checkpoint holds no generator.
            torch.manual_seed(hash((self.settings.train.seed, engine.global_steps, self._rank)))
        size = UpdateSize(update.response_tokens, update.responses)
        sums: dict[str, Any] = defaultdict(float)
        # ZeRO-3 is for models whose whole gradient would not fit on a rank, so it exchanges each pack's.
        with engine.coalesce_grad_reduction() if self.strategy.stage == 2 else nullcontext():
            for position, pack in enumerate(update.packs, start=1):
                engine.set_gradient_accumulation_boundary(position == len(update.packs))
                tokens, extra = passes.forward(self.policy, pack or _FILLER, self.device, self.settings, first_seen)
                loss, terms = grpo_loss(tokens, extra, size, self.settings, self._own_loss)
                # DeepSpeed averages over the ranks, and the loss is already divided by all ranks' tokens.
                self.strategy.backward(loss * (self._world_size if pack else 0), self.policy, None)
                for name, value in terms.items():
                    sums[name] += value.detach() if pack else 0
        lr = self.scheduler.get_last_lr()[0]
        engine.optimizer.check_overflow()
        self.strategy.optimizer_step(None, self.policy, None)
        if not engine.was_step_applied():
            return None
        shares = {name: float(value) for name, value in sums.items()}
        return UpdateResult(shares, self.strategy.get_grad_norm(self.policy), lr)

    def export_weights(self, in_place: bool) -> Weights:
        """Each rank's own weights in place, or else a copy from rank 0. Leaves the GPU's memory to the sampler."""
        module = self.policy.model.module
        weights = SharedWeights(module.named_parameters()) if in_place else CopiedWeights(self._plain_weights())
        self._synchronize()
        torch.cuda.empty_cache()
        return weights

    def _plain_weights(self) -> Weights:
        if not self.settings.ds.lora.rank:
            return self._gathered(adapters=False)
        return lora.merged(self._gathered(adapters=False), self._adapters(), self.settings.ds.lora)

    def _adapters(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self._gathered(adapters=True)}

    def _gathered(self, adapters: bool) -> Iterator[tuple[str, Tensor]]:
        """Every rank has to run through it, and only rank 0 gets anything."""
        for name, parameter in self.policy.model.module.named_parameters():
            if lora.is_adapter(name) == adapters:
                with deepspeed.zero.GatheredParameters(parameter, enabled=self.strategy.stage == 3):
                    if self._rank == 0:
                        yield name, parameter

    def save(self, state_folder: Path, model_folder: Path) -> None:
        if self.settings.ds.lora.rank:
            self._save_with_adapters(state_folder, model_folder)
            return
        self.strategy.save_ckpt(self.policy.model, str(state_folder), tag="state")
        self.strategy.save_model(self.policy, TokenizerFiles(self._source), str(model_folder))

    def _save_with_adapters(self, state_folder: Path, model_folder: Path) -> None:
        """OpenRLHF's strategy would store the frozen weights twice, and export only the adapters."""
        engine = self.policy.model
        engine.save_checkpoint(str(state_folder), tag="state", exclude_frozen_parameters=True)
        adapters = self._adapters()
        weights = {name: weight.detach().to("cpu", copy=True) for name, weight in self._plain_weights()}
        if self._rank == 0:
            engine.module.save_pretrained(model_folder, state_dict=weights)
            TokenizerFiles(self._source).save_pretrained(str(model_folder))
            lora.save_adapter(model_folder / ADAPTER_FOLDER, adapters, self.settings.ds.lora)
        dist.barrier()

    def restore(self, state_folder: Path) -> None:
        old_ranks = len(list(state_folder.glob("state/*optim_states.pt")))
        if not old_ranks:
            raise InputError(f"{state_folder} holds no checkpoint. Remove its folder to resume from the one before.")
        try:
            with patches.loading_only_data():
                if old_ranks == self._world_size:
                    has_every_weight = not self.settings.ds.lora.rank
                    self.strategy.load_ckpt(self.policy.model, str(state_folder), "state", has_every_weight)
                else:
                    load_resharded(self.policy.model, state_folder / "state", old_ranks)
        except pickle.UnpicklingError:
            raise InputError(
                f"{state_folder} holds more than tensors and settings, and loading it could run code. "
                "Remove its folder to resume from the one before."
            ) from None

    def _synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
