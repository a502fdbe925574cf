"""OpenRLHF's `DeepspeedStrategy`, for either device and any number of ranks."""

from types import SimpleNamespace
from typing import Any

from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.upstream import DeepspeedStrategy


class Strategy(DeepspeedStrategy):
    """For a process group that has already started: `setup_distributed` knows only CUDA."""

    def __init__(self, settings: Settings, world_size: int) -> None:
        # The plan decides the batches, so DeepSpeed sees one micro-batch on each rank and no accumulation.
        args = SimpleNamespace(
            ds=SimpleNamespace(**settings.ds.model_dump(), tensor_parallel_size=1),
            train=SimpleNamespace(dynamic_batch_enable=True),
        )
        super().__init__(settings.train.seed, train_batch_size=world_size, zero_stage=settings.ds.zero_stage, args=args)
        self.world_size = world_size

    def get_ds_train_config(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        config = super().get_ds_train_config(*args, **kwargs)
        # FusedAdam is compiled with nvcc on first use.
        config["optimizer"]["params"]["torch_adam"] = True
        # The learner checks the gradient itself, since DeepSpeed does so only under ZeRO-2.
        config["bf16"]["check_grad_overflow"] = False
        del config["steps_per_print"]
        return config


def idle_bytes(parameter_count: int, ranks: int, settings: Settings) -> int:
    """The GPU memory that a rank keeps between steps."""
    width = 2 if settings.ds.param_dtype == "bf16" else 4
    models = width * (2 if settings.algo.kl.init_coef > 0 else 1)
    master_weights_and_moments = 12
    if settings.ds.zero_stage == 3:
        return parameter_count * (models + width + master_weights_and_moments) // ranks
    return parameter_count * models + parameter_count * master_weights_and_moments // ranks
