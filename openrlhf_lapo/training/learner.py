"""One rank of the learner: the policy, its KL reference, and GRPO's update."""

import gc
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from openrlhf_lapo import patches
from openrlhf_lapo.cluster import enter_slot
from openrlhf_lapo.errors import InputError
from openrlhf_lapo.models import TokenizerFiles
from openrlhf_lapo.sampling.base import DTYPES, Weights
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.plan import Pack, RankWork, Sample, Update
from openrlhf_lapo.training.policy import PackedActor, PackedBatch
from openrlhf_lapo.training.strategy import Strategy
from openrlhf_lapo.training.upstream import BaseModelActor, PolicyLoss, aggregate_loss, compute_approx_kl
from openrlhf_lapo.training.weights import CopiedWeights, SharedWeights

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
        self.strategy = Strategy(settings, self._world_size)
        actor = settings.actor
        policy = self._load(path).train()
        if actor.gradient_checkpointing_enable:
            policy.gradient_checkpointing_enable()
        optimizer = actor.model_dump() | {"optim": "adam", "scheduler_steps": total_updates}
        self.policy, _, self.scheduler = self.strategy.prepare((policy, optimizer))
        self.reference = self.strategy.prepare(self._load(path)).eval() if settings.algo.kl.init_coef > 0 else None
        self.policy_loss = PolicyLoss(*(actor.eps_clip_low_high or (actor.eps_clip, actor.eps_clip)))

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

    def learn(self, work: RankWork) -> dict[str, Any]:
        """Runs one rollout step's updates. Returns this rank's sums, which `Learners.learn` makes into metrics."""
        started = time.perf_counter()
        old: dict[Sample, Tensor] = {}
        with torch.no_grad():
            for pack in work.to_score:
                batch = PackedBatch(pack or _FILLER, self.device)
                old.update(zip(pack, self.policy(batch).split(batch.response_lengths), strict=False))
        self._synchronize()
        scored = time.perf_counter()
        updates = [self._update(update, old) for update in work.updates]
        gaps = [
            np.abs(logprobs.cpu().numpy() - sample.sampler_logprobs)
            for sample, logprobs in old.items()
            if sample.sampler_logprobs is not None
        ]
        self._synchronize()
        times = {"time/old_logprobs": scored - started, "time/update": time.perf_counter() - scored}
        peak = {"learner_peak_gib": torch.cuda.max_memory_reserved() / 2**30} if self.device == "cuda" else {}
        return {"updates": updates, "gaps": gaps, "maxima": times | peak}

    def _update(self, update: Update, old: dict[Sample, Tensor]) -> dict[str, float] | None:
        """One optimiser step. Returns None, and changes nothing, if the gradient is not finite."""
        engine = self.policy.model
        sums: dict[str, Any] = defaultdict(float)
        for position, pack in enumerate(update.packs, start=1):
            # Without this, ZeRO-2 keeps only the last pack's gradient.
            engine.set_gradient_accumulation_boundary(position == len(update.packs))
            loss, terms = self._loss(pack or _FILLER, old, update.response_tokens)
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
        return shares | {"grad_norm": self.strategy.get_grad_norm(self.policy), "lr": lr}

    def _loss(self, pack: Pack, old: dict[Sample, Tensor], update_tokens: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The pack's part of the update's token mean: of the loss, and of each logged term."""
        batch, kl_settings = PackedBatch(pack, self.device), self.settings.algo.kl
        with torch.no_grad():
            reference = self.reference(batch) if self.reference else None
        entropy_coef = self.settings.actor.entropy_coef
        logprobs, entropy = self.policy(batch, with_entropy=True) if entropy_coef else (self.policy(batch), None)
        # A sample that was not scored beforehand is in the first update, or its ratio does not matter.
        parts = zip(pack, logprobs.detach().split(batch.response_lengths), strict=True)
        old_logprobs = torch.cat([old.setdefault(sample, part) for sample, part in parts])
        per_sample = np.array([(sample.advantage, not sample.taught) for sample in pack], np.float32)
        advantages, sampled = torch.from_numpy(np.repeat(per_sample, batch.response_lengths, axis=0)).to(self.device).T

        terms, regulariser = {}, 0.0
        if any(sample.taught for sample in pack):
            terms["declaration_loss"] = -(logprobs * (1 - sampled)).sum()
        if entropy is not None:
            terms["entropy"] = aggregate_loss(entropy, sampled, batch_num_tokens=update_tokens)
            regulariser -= entropy_coef * terms["entropy"]
        if reference is not None:
            penalised = logprobs if kl_settings.use_loss else old_logprobs
            # The reference never declares a budget, and must not pull against a lesson.
            kl = compute_approx_kl(penalised, reference, kl_estimator=kl_settings.estimator) * sampled
            terms["kl"] = aggregate_loss(kl, sampled, batch_num_tokens=update_tokens)
            if kl_settings.use_loss:
                regulariser += kl_settings.init_coef * terms["kl"]
            else:
                still_to_come = [part.flip(0).cumsum(0).flip(0) for part in kl.split(batch.response_lengths)]
                advantages = advantages - kl_settings.init_coef * torch.cat(still_to_come)
        mask = torch.ones_like(advantages)
        loss, clipped, *_ = self.policy_loss(logprobs, old_logprobs, advantages, mask, batch_num_tokens=update_tokens)
        return loss + regulariser, terms | {"policy_loss": loss, "clip_share": clipped * len(mask) / update_tokens}

    def export_weights(self, in_place: bool) -> Weights:
        """Each rank's own weights in place, or else a copy from rank 0. Leaves the GPU's memory to the sampler."""
        module = self.policy.model.module
        weights = SharedWeights(module.named_parameters()) if in_place else CopiedWeights(self._gathered_parameters())
        self._synchronize()
        torch.cuda.empty_cache()
        return weights

    def _gathered_parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.policy.model.module.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter, enabled=self.strategy.stage == 3):
                if self._rank == 0:
                    yield name, parameter

    def save(self, state_folder: Path, model_folder: Path) -> None:
        self.strategy.save_ckpt(self.policy.model, str(state_folder), tag="state")
        self.strategy.save_model(self.policy, TokenizerFiles(self._source), str(model_folder))

    def restore(self, state_folder: Path) -> None:
        path, _ = self.strategy.load_ckpt(self.policy.model, str(state_folder), tag="state")
        if path is None:
            raise InputError(f"{state_folder} holds no checkpoint. Remove its folder to resume from the one before.")

    def _synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
