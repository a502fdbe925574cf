"""The learner's ranks, as one of OpenRLHF's actor groups."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from openrlhf_lapo.cluster import Slots
from openrlhf_lapo.errors import RunError
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.learner import Learner
from openrlhf_lapo.training.plan import Sample, plan_step
from openrlhf_lapo.training.upstream import RayActorGroup
from openrlhf_lapo.watch import get

logger = logging.getLogger(__name__)


class Learners(RayActorGroup):
    def __init__(self, slots: Slots) -> None:
        """Starts the processes. They take no memory to speak of until `join`."""
        super().__init__(1, slots.count, slots.remote(Learner), slots.group, num_gpus_per_actor=slots.gpu_share)
        self.actors = self._actor_handlers
        self._device = slots.device

    def join(self, shared_paths: list[Path]) -> None:
        get(self.async_run_method("join", self._device, shared_paths))

    def load(self, settings: Settings, model_path: Path, total_steps: int) -> None:
        self._settings = settings
        # The ranks need no method, and could not import one from a user's file.
        theirs = settings.model_copy(update={"method": None})
        get(self.async_init_model_from_pretrained(theirs, model_path, total_steps * settings.updates_per_step))

    def learn(self, samples: Sequence[Sample], lessons: Sequence[Sample] = ()) -> dict[str, float]:
        """Updates the policy on `samples`, in their order, and returns the step's metrics."""
        work = plan_step(samples, len(self.actors), self._settings, lessons)
        ranks = get([actor.learn.remote(own) for actor, own in zip(self.actors, work, strict=True)])
        updates = list(zip(*(rank["updates"] for rank in ranks), strict=True))
        applied = [shares for shares in updates if shares[0] is not None]
        if not applied:
            raise RunError(
                "no update of this step had a finite gradient, so none was applied. "
                "Check the model's weights and the learning rate."
            )
        skipped = len(updates) - len(applied)
        if skipped:
            logger.warning("Skipped %d update(s) whose gradient was not finite", skipped)
        terms = {name for shares in applied for share in shares for name in share} - {"grad_norm", "lr"}
        metrics = {
            name: sum(share.get(name, 0) for shares in applied for share in shares) / len(applied)
            for name in sorted(terms)
        }
        if "declaration_loss" in metrics:
            metrics["declaration_loss"] *= len(applied) / self._settings.train.max_epochs / len(lessons)
        metrics |= {
            "grad_norm": float(np.mean([shares[0]["grad_norm"] for shares in applied])),
            "lr": applied[-1][0]["lr"],
            "updates": len(applied),
            "skipped_updates": skipped,
        }
        # The worst rollout's mean, so that one engine with wrong weights is not averaged away by the others.
        if gaps := [gap for rank in ranks for gap in rank["gaps"]]:
            metrics["logprob_gap"] = float(np.concatenate(gaps).mean())
            metrics["logprob_gap_worst"] = float(np.max([gap.mean() for gap in gaps]))
        return metrics | {name: max(rank["maxima"][name] for rank in ranks) for name in ranks[0]["maxima"]}

    def export_weights(self) -> list[Any]:
        """For each slot's engine, a reference to the policy's weights, once every rank has freed its GPU."""
        settings = self._settings
        in_place = self._device == "cuda" and settings.ds.zero_stage == 2 and not settings.vllm.sync_with_ray
        references = self.async_run_method("export_weights", in_place)
        get(references)
        return references if in_place else references[:1] * len(references)

    def save(self, state_folder: Path, model_folder: Path) -> None:
        get(self.async_run_method("save", state_folder, model_folder))

    def restore(self, state_folder: Path) -> None:
        get(self.async_run_method("restore", state_folder))
