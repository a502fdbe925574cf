"""A run's folder. Whatever stops the process, the newest checkpoint is whole and the logs can be cut back to it."""

import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from openrlhf_lapo.checkpoints import Checkpoint, Progress
from openrlhf_lapo.errors import InputError
from openrlhf_lapo.files import json_lines, publish, read_versioned, write_json, write_text
from openrlhf_lapo.methods.base import Group
from openrlhf_lapo.methods.records import BUDGETS_FILE, group_record
from openrlhf_lapo.models import MODEL_FOLDER
from openrlhf_lapo.resuming import differences

logger = logging.getLogger(__name__)

VERSION = 1
_LOG_SUFFIXES = (".log", ".out", ".err")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.model_folder = self.path / MODEL_FOLDER
        self.config_file = self.path / "config.json"
        self._metrics_file = self.path / "metrics.jsonl"
        self._checkpoints = self.path / "checkpoints"

    def require_empty(self) -> None:
        """Logs may be there already: a shell or a scheduler opens them before the command starts."""
        if any(not path.name.startswith(".") and path.suffix not in _LOG_SUFFIXES for path in self.path.glob("*")):
            raise InputError(f"{self.path} holds other files. Pass a new or empty --run_dir.")

    def holds(self, config: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> bool:
        """Whether the run of `config` has begun here. Raises if anything else is here."""
        if not self.config_file.exists():
            self.require_empty()
            return False
        stored = read_versioned(self.config_file, VERSION)
        if not self.has_begun():
            return False
        if found := differences(stored, config, defaults or {}):
            raise InputError(
                f"{self.path} holds another run: {'; '.join(found)}. "
                "Resume it as it was started, or pass another --run_dir."
            )
        return True

    def has_begun(self) -> bool:
        """A start that failed before its first step left nothing to protect."""
        return bool(self.checkpoints() or self.model_folder.exists() or self.metrics())

    def claim(self, config: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        """Records a new run's `config`, or checks that it describes the run that is already here."""
        if not self.holds(config, defaults):
            write_json(self.config_file, {"version": VERSION, **config})
            write_text(self._metrics_file, "")

    def metrics(self) -> list[dict[str, Any]]:
        """A last line that a crash cut short is left out."""
        lines = self._metrics_file.read_bytes().split(b"\n")[:-1] if self._metrics_file.exists() else []
        metrics = []
        for number, line in enumerate(lines, start=1):
            try:
                metrics.append(json.loads(line))
            except ValueError:
                raise InputError(f"{self._metrics_file}, line {number} is damaged. Delete that line.") from None
        return metrics

    def record_step(self, metrics: Mapping[str, Any], groups: Sequence[Group], example: Mapping[str, Any]) -> None:
        name = f"step_{metrics['step']:06d}"
        write_text(self.path / "groups" / f"{name}.jsonl", json_lines(map(group_record, groups)))
        write_json(self.path / "examples" / f"{name}.json", {"version": VERSION, **example})
        with self._metrics_file.open("a") as file:
            file.write(json_lines([{"version": VERSION, **metrics}]))
            file.flush()
            os.fsync(file.fileno())

    def amend_step(self, step: int, more: Mapping[str, Any]) -> None:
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
                "Restore one from a copy, or remove that folder to start the run again."
            )
        return None

    @contextmanager
    def new_checkpoint(self, progress: Progress, ranks: int, keep: int) -> Iterator[Checkpoint]:
        """Yields a checkpoint to fill. It gets its name when it is complete, and only then are old ones removed."""
        with staged(self._checkpoints / f"step_{progress.step:06d}") as partial:
            checkpoint = Checkpoint(partial)
            yield checkpoint
            checkpoint.seal(progress, ranks)
            write_text(self.path / BUDGETS_FILE, checkpoint.budgets_file.read_text())
        for old in self.checkpoints()[:-keep]:
            # Renamed first, so that a half-removed checkpoint never passes for a whole one.
            shutil.rmtree(old.path.rename(partial))

    def finish(self, checkpoint: Checkpoint) -> None:
        """`model/` appears last, and so marks a finished run."""
        self.tidy()
        with staged(self.model_folder) as partial:
            shutil.copytree(checkpoint.model_folder, partial, dirs_exist_ok=True)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `folder` if the block ends without an error."""
    partial = folder.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
