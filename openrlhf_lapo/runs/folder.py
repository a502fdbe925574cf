"""A run's folder. Whatever stops the process, the newest checkpoint is whole and the logs can be cut back to it."""

import json
import logging
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from openrlhf_lapo.methods.base import Group
from openrlhf_lapo.methods.records import BUDGETS_FILE, group_record
from openrlhf_lapo.runs.chatter import LOG_FILE
from openrlhf_lapo.runs.checkpoints import Checkpoint, Progress
from openrlhf_lapo.runs.models import BEST_FOLDER, MODEL_FOLDER
from openrlhf_lapo.runs.resuming import differences
from openrlhf_lapo.runtime.errors import InputError
from openrlhf_lapo.runtime.files import (
    appending,
    complete_lines,
    json_lines,
    publish,
    read_versioned,
    write_json,
    write_text,
)

logger = logging.getLogger(__name__)

VERSION = 1
_LOG_SUFFIXES = (".log", ".out", ".err")


def _of_the_problems(fingerprints: Mapping[str, str]) -> dict[str, str]:
    return {name: fingerprints[name] for name in ("data", "budgets")}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.model_folder = self.path / MODEL_FOLDER
        self.best_folder = self.path / BEST_FOLDER
        self.log_file = self.path / LOG_FILE
        self.config_file = self.path / "config.json"
        self._metrics_file = self.path / "metrics.jsonl"
        self._start_file = self.path / "validation_at_start.json"
        self._questions_file = self.path / "questions.json"
        self._checkpoints = self.path / "checkpoints"

    @property
    def config(self) -> dict[str, Any]:
        return read_versioned(self.config_file, VERSION)

    def has_started(self) -> bool:
        """Whether this is a run's folder. A model's folder has a config.json too."""
        return self.config_file.is_file() and self._metrics_file.is_file()

    def began_before_inheritance(self) -> bool:
        """Whether a release up to 0.2.0 began the run, and so resolved its command in another way."""
        return self.has_started() and self.has_begun() and "provenance" not in self.config

    def require_empty(self) -> None:
        """Logs may be there already: a shell or a scheduler opens them before the command starts."""
        if any(not path.name.startswith(".") and path.suffix not in _LOG_SUFFIXES for path in self.path.glob("*")):
            raise InputError(f"{self.path} holds other files. Pass a new or empty --run_dir.")

    def holds(self, config: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> bool:
        """Whether the run of `config` has begun here. Raises if anything else is here."""
        if not self.config_file.exists():
            self.require_empty()
            return False
        stored = self.config
        if not self.has_begun():
            return False
        if self.reads_its_problems_anew(config):
            # The starting budgets are those of the problems, so they differ with them.
            config = {**config, "fingerprints": config["fingerprints"] | _of_the_problems(stored["fingerprints"])}
        if found := differences(stored, config, defaults or {}):
            raise InputError(
                f"{self.path} holds another run: {'; '.join(found)}. "
                "Resume it as it was started, or pass another --run_dir."
            )
        if self._lost_its_weights():
            raise InputError(
                f"{self.path} holds the history of {len(self.metrics())} steps of this run, but its model and "
                "checkpoints have been removed, and training again would erase that history. Restore one of them, "
                "pass another --run_dir, or delete the folder."
            )
        return True

    def reads_its_problems_anew(self, config: Mapping[str, Any]) -> bool:
        """Whether the run's own, unchanged source now gives other problems, because 0.2.0 or earlier misread it."""
        if not self.began_before_inheritance():
            return False
        stored = self.config
        old, new = stored["settings"]["data"], config["settings"]["data"]
        if stored["fingerprints"]["data"] == config["fingerprints"]["data"] or any(old[k] != new[k] for k in old):
            return False
        # Those releases kept no checksum of the source. A named set or a hub id has no files here.
        source, began = Path(new["prompt_dataset"]).expanduser(), self.config_file.stat().st_mtime
        return all(path.stat().st_mtime <= began for path in (source, *source.rglob("*")) if path.is_file())

    def _lost_its_weights(self) -> bool:
        """budgets.json comes with the first checkpoint. A run that died before that has to start again."""
        was_saved = (self.path / BUDGETS_FILE).exists() and not (self._checkpoints / ".partial").exists()
        return was_saved and not self.checkpoints() and not self.model_folder.exists()

    def has_begun(self) -> bool:
        """A start that failed before its first step left nothing to protect."""
        return bool(self.checkpoints() or self.model_folder.exists() or self.metrics())

    def claim(self, config: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        """Records a new run's `config`, or checks that it describes the run that is already here."""
        if not self.holds(config, defaults):
            # An earlier start that failed before its first step may have been of another run.
            self._start_file.unlink(missing_ok=True)
            self._questions_file.unlink(missing_ok=True)
            write_json(self.config_file, {"version": VERSION, **config})
            write_text(self._metrics_file, "")

    def metrics(self) -> list[dict[str, Any]]:
        """A last line that a crash cut short is left out."""
        metrics = []
        for number, line in enumerate(complete_lines(self._metrics_file), start=1):
            try:
                metrics.append(json.loads(line))
            except ValueError:
                raise InputError(f"{self._metrics_file}, line {number} is damaged. Delete that line.") from None
        return metrics

    def record_responses(self, step: int, groups: Sequence[Group], example: Mapping[str, Any]) -> None:
        name = f"step_{step:06d}"
        write_text(self.path / "groups" / f"{name}.jsonl", json_lines(map(group_record, groups)))
        write_json(self.path / "examples" / f"{name}.json", {"version": VERSION, **example})

    def record_metrics(self, metrics: Mapping[str, Any]) -> None:
        with appending(self._metrics_file) as append:
            append({"version": VERSION, **metrics})

    def validations(self) -> list[dict[str, Any]]:
        """The lines that hold validation's figures, from step 0 on."""
        start = [read_versioned(self._start_file, VERSION)] if self._start_file.exists() else []
        return start + [line for line in self.metrics() if "eval/tokens" in line]

    @property
    def last_logged(self) -> float:
        """As seconds since the epoch."""
        return self._metrics_file.stat().st_mtime

    def questions(self) -> dict[str, str]:
        """By problem id. Runs that release 0.2.0 finished have none."""
        return read_versioned(self._questions_file, VERSION)["questions"] if self._questions_file.exists() else {}

    def record_questions(self, questions: Mapping[str, str]) -> None:
        if not self._questions_file.exists():
            write_text(self._questions_file, json_lines([{"version": VERSION, "questions": questions}]))

    def example(self, step: int) -> dict[str, Any] | None:
        path = self.path / "examples" / f"step_{step:06d}.json"
        return read_versioned(path, VERSION) if path.exists() else None

    def amend_step(self, step: int, more: Mapping[str, Any]) -> None:
        if step == 0:
            # metrics.jsonl has one line for each rollout step, and no other.
            write_json(self._start_file, {"version": VERSION, "step": 0, **more})
            return
        lines = ({**line, **more} if line["step"] == step else line for line in self.metrics())
        write_text(self._metrics_file, json_lines(lines))

    def rewind(self, step: int) -> None:
        """Forgets what was logged after `step`, since those steps are about to be run again."""
        self.tidy()
        write_text(self._metrics_file, json_lines(line for line in self.metrics() if line["step"] <= step))
        for folder in ("groups", "examples"):
            for path in (self.path / folder).glob("step_*"):
                if int(path.stem.removeprefix("step_")) > step:
                    path.unlink()

    def tidy(self) -> None:
        """Removes what a killed process was writing."""
        shutil.rmtree(self._checkpoints / ".partial", ignore_errors=True)
        for folder in ("", "groups", "examples"):
            for path in (self.path / folder).glob(".*.partial"):
                path.unlink()

    def partial_bytes(self) -> int:
        """The space that `tidy` would free."""
        return sum(path.stat().st_size for path in self._checkpoints.glob(".partial/**/*"))

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return [Checkpoint(path) for path in sorted(self._checkpoints.glob("step_" + "[0-9]" * 6))]

    def latest_checkpoint(self) -> Checkpoint | None:
        return next(reversed(self.checkpoints()), None)

    def last_good_checkpoint(self) -> Checkpoint | None:
        """Newer ones that are damaged are set aside under other names."""
        damaged: dict[Path, str] = {}
        for checkpoint in reversed(self.checkpoints()):
            if damage := checkpoint.damage():
                damaged[checkpoint.path] = damage
                continue
            for path, damage in damaged.items():
                aside = path.rename(path.with_name(f"damaged_{path.name}_{time.time_ns()}"))
                logger.warning("%s is damaged: %s. It is now %s, which may be deleted.", path, damage, aside.name)
            return checkpoint
        if damaged:
            found = "; ".join(f"in {path.name}, {damage}" for path, damage in damaged.items())
            raise InputError(
                f"every checkpoint in {self._checkpoints} is damaged: {found}. "
                "Restore one from a copy, or pass another --run_dir to start the run again."
            )
        return None

    @contextmanager
    def new_checkpoint(self, progress: Progress, ranks: int, keep: int) -> Iterator[Checkpoint]:
        """Yields a checkpoint to fill. It gets its name when it is complete, and only then are old ones removed."""
        final = self._checkpoints / f"step_{progress.step:06d}"
        with staged(final) as partial:
            checkpoint = Checkpoint(partial)
            yield checkpoint
            checkpoint.seal(progress, ranks)
        write_text(self.path / BUDGETS_FILE, Checkpoint(final).budgets_file.read_text())
        for old in self.checkpoints()[:-keep]:
            # Renamed first, so that a half-removed checkpoint never passes for a whole one.
            shutil.rmtree(old.path.rename(partial))

    def finish(self, checkpoint: Checkpoint) -> None:
        """`model/` appears last, and so marks a finished run."""
        self.tidy()
        write_text(self.path / BUDGETS_FILE, checkpoint.budgets_file.read_text())
        with staged(self.model_folder) as partial:
            shutil.copytree(checkpoint.model_folder, partial, dirs_exist_ok=True)


@contextmanager
def staged(folder: Path, name: str = ".partial") -> Iterator[Path]:
    """Yields an empty folder that becomes `folder` if the block ends without an error."""
    partial = folder.with_name(name)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
