"""Estimates, in bytes, of what a run needs. They follow from the sizes of its tensors, and are not measurements."""

from dataclasses import dataclass

from openrlhf_lapo.models import Model
from openrlhf_lapo.settings import Settings

GIB = 2**30
_MASTER_WEIGHTS_AND_MOMENTS = 12
# Two CUDA contexts, a sleeping engine's graphs, NCCL's buffers and ZeRO's bucket.
_GPU_OVERHEAD = 4 * GIB
# A chunk of logits in bf16 and twice in fp32.
_HEAD_CHUNK = 10 * 2**27
# An interpreter with PyTorch, DeepSpeed and transformers.
_PROCESS = GIB // 2


@dataclass(frozen=True)
class Needs:
    settings: Settings
    model: Model
    ranks: int

    @property
    def _width(self) -> int:
        return 2 if self.settings.ds.param_dtype == "bf16" else 4

    @property
    def idle(self) -> int:
        """What a rank keeps on its GPU between steps."""
        ds, count = self.settings.ds, self.model.parameter_count
        models = count * self._width * (2 if self.settings.algo.kl.init_coef > 0 else 1)
        optimiser = 0 if ds.adam_offload else count * _MASTER_WEIGHTS_AND_MOMENTS
        if ds.zero_stage == 3:
            return (models + optimiser + count * self._width) // self.ranks
        return models + optimiser // self.ranks

    @property
    def activations_per_token(self) -> int:
        """What the backward pass keeps, with Liger's layers, which recompute the rest."""
        config = self.model.config
        layer = self._width * (3 * config.intermediate_size + 6 * config.hidden_size)
        if not self.settings.ds.use_liger_kernel:
            layer += self._width * config.intermediate_size + 8 * config.hidden_size
        if self.settings.actor.gradient_checkpointing_enable:
            return layer + config.num_hidden_layers * self._width * config.hidden_size
        return config.num_hidden_layers * layer

    @property
    def peak(self) -> int:
        """The most that a rank's GPU holds during an update."""
        settings, config = self.settings, self.model.config
        tokens = max(settings.train.max_tokens_per_gpu, settings.data.max_len)
        # This pass's gradient, the sum so far, and its copy for the step.
        gradients = 0 if settings.ds.adam_offload else 3 * self._width * self.model.parameter_count // self.ranks
        head = _HEAD_CHUNK + (4 + 2 * self._width) * config.vocab_size * config.hidden_size
        return self.idle + gradients + tokens * self.activations_per_token + head + _GPU_OVERHEAD

    def host(self, on_gpus: bool) -> int:
        """The least main memory, over all ranks."""
        count = self.model.parameter_count
        total = (2 * self.ranks + 1) * _PROCESS
        if self.settings.ds.adam_offload or not on_gpus:
            total += count * (_MASTER_WEIGHTS_AND_MOMENTS + 4 + self._width)
        else:
            # Saving and restoring take the optimiser's state through the host.
            total += count * _MASTER_WEIGHTS_AND_MOMENTS
        return total + count * self._width * (1 if on_gpus else 3 * self.ranks)

    @property
    def export(self) -> int:
        return self.model.parameter_count * self._width

    @property
    def checkpoint(self) -> int:
        return self.model.parameter_count * _MASTER_WEIGHTS_AND_MOMENTS + 2 * self.export
