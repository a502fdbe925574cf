"""A run from start to end: check, claim the folder, train from the last good checkpoint, export."""

import logging
from contextlib import ExitStack
from pathlib import Path

from openrlhf_lapo.errors import RunError
from openrlhf_lapo.files import locked
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.checks import Checks

logger = logging.getLogger(__name__)


def train(settings: Settings) -> Path | None:
    """Trains or resumes the run in `settings.run_dir`. Returns its model, or None if it was asked to stop early."""
    checks = Checks(settings)
    checks.require_all()
    inputs, run, total_steps = checks.inputs, checks.run, checks.inputs.total_steps
    with locked(run.path):
        run.claim(inputs.description, settings.defaults())
        if run.model_folder.exists():
            logger.info("The run in %s has already finished", run.path)
            return run.model_folder
        checkpoint = run.last_good_checkpoint()
        done = checkpoint.progress.step if checkpoint else 0
        last = min(total_steps, settings.stop_after_step or total_steps)
        logger.info(
            "%s: %d problems, %d steps of %d updates, in %s%s",
            *(settings.method.name, len(inputs.problems), total_steps, settings.updates_per_step, run.path),
            f", resuming after step {done}" if done else "",
        )
        # Imported only now, so that a mistake is reported without waiting for DeepSpeed.
        from openrlhf_lapo.training.trainer import Trainer, lacks_validation

        if done < last or lacks_validation(inputs, run, done):
            try:
                with ExitStack() as stack:
                    Trainer(stack, inputs, run, checkpoint).run_until(last)
            except RunError as error:
                saved = run.latest_checkpoint()
                place = f"after step {saved.progress.step}" if saved else "from its start"
                error.args = (f"{str(error).rstrip('.')}. The same command resumes the run {place}.",)
                raise
            checkpoint = run.latest_checkpoint()
        if checkpoint is None or checkpoint.progress.step < total_steps:
            logger.info("Stopped. The same command without --stop_after_step resumes the run.")
            return None
        run.finish(checkpoint)
        return run.model_folder
