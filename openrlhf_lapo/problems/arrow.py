"""Reads the rows of a Parquet file or a `save_to_disk` folder. Importing `datasets` for it would take a second."""

import gzip
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.problems.columns import Rows
from openrlhf_lapo.problems.limits import check_size

_BATCH_ROWS = 1024


def read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            check_size(path, size=sum(group.total_byte_size for group in groups), rows=parquet.metadata.num_rows)
            return batch_rows(path, parquet.iter_batches(_BATCH_ROWS))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as Parquet ({error}). Copy or export it again.") from None


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def read_saved_dataset(folder: Path, split: str | None) -> Rows:
    import pyarrow

    def batches(folder: Path) -> Iterator[Any]:
        for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]:
            yield from pyarrow.ipc.open_stream(pyarrow.memory_map(str(folder / shard["filename"])))

    try:
        if (index := folder / "dataset_dict.json").is_file():
            folder /= choose_split(folder, json.loads(index.read_bytes())["splits"], split)
        return batch_rows(folder, batches(folder))
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot load {folder} ({error!r}). Save it again with `save_to_disk`.") from None


def choose_split(source: Path | str, splits: Collection[str], split: str | None) -> str:
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(f"{source} has no split {split!r}. Choose one of {', '.join(splits)} with split.")
    return split


def batch_rows(source: Path | str, batches: Iterable[Any]) -> Rows:
    """Counts all the batches first: rows take far more time and memory as Python's objects."""
    counted, size, rows = [], 0, 0
    for batch in batches:
        counted.append(batch)
        size, rows = size + batch.nbytes, rows + batch.num_rows
        check_size(source, size=size, rows=rows)
    return list(enumerate((row for batch in counted for row in batch.to_pylist()), start=1))
