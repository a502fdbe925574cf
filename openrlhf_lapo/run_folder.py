"""A run's folder. Whatever stops the process, the newest checkpoint is whole and the logs can be cut back to it."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.files import json_lines, publish, read_versioned, write_json, write_text
from openrlhf_lapo.methods.base import Group
from openrlhf_lapo.methods.records import BUDGETS_FILE, group_record
from openrlhf_lapo.models import MODEL_FOLDER
from openrlhf_lapo.schema import flatten

VERSION = 1
_LOG_SUFFIXES = (".log", ".out", ".err")

# These change speed, memory, place or logging, but not what is learnt. A run may resume with other values.
FREE_SETTINGS = (
    "run_dir",
    "stop_after_step",
    "device",
    "sampler",
    "actor.num_",
    "actor.gradient_checkpointing_enable",
    "train.max_tokens_per_gpu",
    "train.max_logprob_gap",
    "ds.use_liger_kernel",
    "vllm.",
    "ckpt.",
    "logger.",
    "eval.",
    # What these name is compared by its fingerprint, so that files can move.
    "actor.model_name_or_path",
    "data.prompt_dataset",
    "budgets.path",
)


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def state_folder(self) -> Path:
        """DeepSpeed's checkpoint, as OpenRLHF writes it."""
        return self.path / "_actor"

    @property
    def model_folder(self) -> Path:
        return self.path / MODEL_FOLDER

    @property
    def budgets_file(self) -> Path:
        return self.model_folder / BUDGETS_FILE

    @property
    def state(self) -> dict[str, Any]:
        return read_versioned(self.path / "state.json", VERSION)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.model_folder = self.path / MODEL_FOLDER
        self.config_file = self.path / "config.json"
        self._metrics_file = self.path / "metrics.jsonl"
        self._checkpoints = self.path / "checkpoints"

    def require_empty(self) -> None:
        """Logs may be there already: a shell or a scheduler opens them before the command starts."""
        if any(not path.name.startswith(".") and path.suffix not in _LOG_SUFFIXES for path in self.path.iterdir()):
            raise InputError(f"{self.path} holds other files. Pass a new or empty --run_dir.")

    def claim(self, config: Mapping[str, Any]) -> None:
        """Records a new run's `config`, or checks that it describes the run that is already here."""
        if not self.config_file.exists():
            self.require_empty()
        else:
            stored = read_versioned(self.config_file, VERSION)
            # A start that failed before its first step left nothing to protect.
            if self.metrics() or self.latest_checkpoint() or self.model_folder.exists():
                self._check_same(stored, config)
                return
        write_json(self.config_file, {"version": VERSION, **config})
        write_text(self._metrics_file, "")

    def _check_same(self, stored: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        old, new = flatten(stored["settings"]), flatten(config["settings"])
        differences = [
            f"--{key} was {json.dumps(old[key])} and is now {json.dumps(new[key])}"
            for key in old
            if key in new and old[key] != new[key] and not key.startswith(FREE_SETTINGS)
        ]
        differences += [
            f"its {name} had fingerprint {value} and now has {config['fingerprints'][name]}"
            for name, value in stored["fingerprints"].items()
            if value != config["fingerprints"][name]
        ]
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Resume it as it was started, or pass another --run_dir."
            )

    def metrics(self) -> list[dict[str, Any]]:
        """A last line that a crash cut short is left out."""
        text = self._metrics_file.read_text() if self._metrics_file.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def record_step(self, metrics: Mapping[str, Any], groups: Sequence[Group], example: Mapping[str, Any]) -> None:
        name = f"step_{metrics['step']:06d}"
        write_text(self.path / "groups" / f"{name}.jsonl", json_lines(map(group_record, groups)))
        write_json(self.path / "examples" / f"{name}.json", {"version": VERSION, **example})
        with self._metrics_file.open("a") as file:
            file.write(json_lines([{"version": VERSION, **metrics}]))
            file.flush()
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Forgets what was logged after `step`, since those steps are about to be run again."""
        write_text(self._metrics_file, json_lines(line for line in self.metrics() if line["step"] <= step))
        for folder in ("groups", "examples"):
            for path in (self.path / folder).glob("step_*"):
                if int(path.stem.removeprefix("step_")) > step:
                    path.unlink()

    def latest_checkpoint(self) -> Checkpoint | None:
        paths = self._checkpoint_paths()
        return Checkpoint(paths[-1]) if paths else None

    def _checkpoint_paths(self) -> list[Path]:
        return sorted(self._checkpoints.glob("step_" + "[0-9]" * 6))

    @contextmanager
    def new_checkpoint(self, step: int, ranks: int, keep: int) -> Iterator[Checkpoint]:
        """Yields a checkpoint to fill. It gets its name when it is complete, and only then are old ones removed."""
        with staged(self._checkpoints / f"step_{step:06d}") as partial:
            checkpoint = Checkpoint(partial)
            yield checkpoint
            write_json(partial / "state.json", {"version": VERSION, "step": step, "ranks": ranks})
            write_text(self.path / BUDGETS_FILE, checkpoint.budgets_file.read_text())
        for old in self._checkpoint_paths()[:-keep]:
            # Renamed first, so that a half-removed checkpoint never passes for a whole one.
            shutil.rmtree(old.rename(partial))

    def finish(self, checkpoint: Checkpoint) -> None:
        """`model/` appears last, and so marks a finished run."""
        with staged(self.model_folder) as partial:
            shutil.copytree(checkpoint.model_folder, partial, dirs_exist_ok=True)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `folder` if the block ends without an error."""
    partial = folder.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    publish(partial, folder)
