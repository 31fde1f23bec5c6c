"""What all data sets share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from luciola.datasets._catalog import CATALOG, offers_download
from luciola.datasets._errors import DataError
from luciola.datasets._records import decode, note_in
from luciola.datasets._root import get_data_dir, root_of, set_data_dir
from luciola.ffrecord import FileReader
from luciola.ffrecord.torch import DataLoader, Dataset

__all__ = ["BaseDataset", "get_data_dir", "register_dataset", "set_data_dir"]

Transform = Callable[..., Any] | None
_Class = TypeVar("_Class", bound=type)


class BaseDataset(Dataset):
    """Subclasses define `__len__`, and a `__getitem__` that turns a list of indices into a list of samples."""

    def __init__(self) -> None:
        pass

    def loader(self, *args: Any, **kwargs: Any) -> Any:
        """An `ffrecord.torch.DataLoader` over this data set."""
        return DataLoader(self, *args, **kwargs)

    def __repr__(self) -> str:
        split = f", split={self.split!r}" if hasattr(self, "split") else ""
        return f"{type(self).__name__}({len(self)} samples{split})"


def register_dataset(cls: _Class) -> _Class:
    """A class decorator that checks that the class is a BaseDataset."""
    if not (isinstance(cls, type) and issubclass(cls, BaseDataset)):
        raise TypeError(f"A data set must be a subclass of BaseDataset, which {cls!r} is not.")
    return cls


def _locate(name: str, miniset: bool, *candidates: str, data_name: str | None = None) -> Path:
    """The first candidate that exists in the folder of the data set `name`, or an error with the next command."""
    paths = [Path(os.path.normpath(root_of(miniset) / CATALOG[name].folder / candidate)) for candidate in candidates]
    for path in paths:
        # An unfinished conversion has only hidden entries.
        if path.is_file() or (path.is_dir() and any(e.name == ".pending" or e.name[0] != "." for e in path.iterdir())):
            return path
    options = (f" --data-name {data_name}" if data_name else "") + (" --miniset" if miniset else "")
    fetch = f"`luciola data download {name}{options}` or " if offers_download(name, data_name) else ""
    raise FileNotFoundError(
        f"{name} has no data at {paths[0]}. Run {fetch}`luciola data convert {name} RAW_DIR{options}`, "
        "or point HFAI_DATASETS_DIR or set_data_dir() to where it is."
    )


def _open_whole(source: Path | list[Path], check_data: bool) -> FileReader:
    """A reader that is sure to have every shard that the conversion wrote."""
    reader = FileReader(source, check_data)
    note = note_in(source, "source") if isinstance(source, Path) else None
    if note and note["shards"] != len(reader.fnames):
        raise DataError(f"{source} has {len(reader.fnames)} of its {note['shards']} shards. Copy or convert it again.")
    return reader


class _RecordDataset(BaseDataset):
    """One sample per record. A transform gets the sample's fields as arguments, and returns what replaces it."""

    def _open(self, source: Any, transform: Transform, check_data: bool, allow_pickle: bool) -> None:
        self.reader = _open_whole(source, check_data)
        self.transform = transform
        self._allow_pickle = allow_pickle

    def process(self, indices: Any, data: list[np.ndarray]) -> list[Any]:
        samples = []
        for index, record in zip(map(int, indices), data, strict=True):
            sample = self._sample(index, _decode(self.reader, index, record, self._allow_pickle))
            samples.append(sample if self.transform is None else self._transformed(self.transform, sample))
        return samples

    def _sample(self, index: int, value: Any) -> Any:
        return value

    def _transformed(self, transform: Callable[..., Any], sample: Any) -> Any:
        return transform(*sample) if isinstance(sample, tuple) else transform(sample)


def _decode(reader: FileReader, index: int, record: np.ndarray, allow_pickle: bool = False) -> Any:
    source = reader.fnames[0] if len(reader.fnames) == 1 else reader.fnames[0].rpartition("/")[0]
    return decode(record, f"Record {index} of {source}", allow_pickle)
