"""A run from start to end: check, claim the folder, train from the last good checkpoint, export."""

import logging
import shlex
from contextlib import ExitStack
from pathlib import Path

from openrlhf_lapo.config.settings import Settings
from openrlhf_lapo.runs.best import keep_if_best
from openrlhf_lapo.runs.chatter import chatter_to
from openrlhf_lapo.runtime.errors import RunError, Stopped
from openrlhf_lapo.runtime.files import locked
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
        run.record_questions({problem.id: problem.question for problem in inputs.problems})
        checkpoint = run.last_good_checkpoint()
        done = checkpoint.progress.step if checkpoint else 0
        last = min(total_steps, settings.stop_after_step or total_steps)
        logger.info(
            "%s: %d problems, %d steps of %d updates, in %s%s",
            *(settings.method.name, len(inputs.problems), total_steps, settings.updates_per_step, run.path),
            f", resuming after step {done}" if done else "",
        )
        logger.info("`lapo status %s` shows how it is going", shlex.quote(settings.run_dir))
        # Imported only now, so that a mistake is reported without waiting for DeepSpeed.
        with chatter_to(run.log_file):
            from openrlhf_lapo.training.loop import train_until
            from openrlhf_lapo.training.trainer import Trainer, lacks_validation

        if done < last or lacks_validation(inputs, run, done):
            try:
                with chatter_to(run.log_file), ExitStack() as stack:
                    train_until(Trainer(stack, inputs, run, checkpoint), last)
            except RunError as error:
                saved = run.latest_checkpoint()
                place = f"after step {saved.progress.step}" if saved else "from its start"
                if not isinstance(error, Stopped):
                    logger.info("What the libraries and the workers printed is in %s", run.log_file)
                error.args = (f"{str(error).rstrip('.')}. The same command resumes the run {place}.",)
                raise
            checkpoint = run.latest_checkpoint()
        keep_if_best(run, inputs.best_key)
        if checkpoint is None or checkpoint.progress.step < total_steps:
            logger.info("Stopped. The same command without --stop_after_step resumes the run.")
            return None
        run.finish(checkpoint)
        return run.model_folder
