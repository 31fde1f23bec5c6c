"""Replacing a file, or the shards of a folder, all at once or not at all."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from luciola.ffrecord._header import SUFFIX

StrPath = str | os.PathLike[str]

_PENDING = ".pending"
_CONTENTS = ".contents"
_PART = re.compile(r"PART_\d+\.ffr")


def part_name(number: int, count: int) -> str:
    """Shards are read in name order, so all `count` of them get as many digits."""
    return f"PART_{number:0{max(5, len(str(count - 1)))}d}{SUFFIX}"


def is_part(name: str) -> bool:
    return _PART.fullmatch(name) is not None


def temporary_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.tmp")


class StagedFile:
    """A file under a temporary name, until `commit` gives it the real one."""

    def __init__(self, path: StrPath) -> None:
        self._path = Path(os.path.realpath(path))
        if self._path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Choose another name for the file.")
        if not self._path.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: create the folder {self._path.parent} first.")
        self._temporary = temporary_sibling(self._path)
        self.file = self._temporary.open("xb", buffering=1 << 18)

    def commit(self) -> None:
        try:
            self.file.flush()
            os.fsync(self.file.fileno())
            self.file.close()
            with contextlib.suppress(OSError):  # nothing to replace, or a file system without modes
                shutil.copymode(self._path, self._temporary)
            self._temporary.replace(self._path)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # a full disk fails the flush as well
            self.file.close()
        self._temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    staged = StagedFile(path)
    try:
        yield staged.file
    except BaseException:
        staged.discard()
        raise
    staged.commit()


def publish(staging: Path, folder: Path) -> None:
    """Replace the shards of `folder` with the files of `staging`, a hidden folder inside it. Other files stay.

    One rename commits. If moving the files out is then interrupted, `members` still finds the whole new set.
    """
    _move_pending(folder)
    names = sorted(name for name in os.listdir(staging) if not name.startswith("."))
    with replacing(staging / _CONTENTS) as file:
        file.write("\n".join(names).encode())
    staging.rename(folder / _PENDING)
    _move_pending(folder)


def members(folder: Path) -> dict[str, Path]:
    """Where each entry of a folder of shards lies, by name."""
    found = {name: folder / name for name in os.listdir(folder)}
    if (names := _pending_names(folder)) is not None:
        found = {name: path for name, path in found.items() if name in names or not is_part(name)}
        found |= {path.name: path for path in (folder / _PENDING).iterdir()}
    return {name: found[name] for name in sorted(found) if not name.startswith(".")}


def _pending_names(folder: Path) -> set[str] | None:
    try:
        return set((folder / _PENDING / _CONTENTS).read_text().splitlines())
    except FileNotFoundError:
        return None


def _move_pending(folder: Path) -> None:
    if _pending_names(folder) is not None:
        current = members(folder)
        for name in os.listdir(folder):
            if is_part(name) and name not in current:
                (folder / name).unlink()
        for name, path in current.items():
            if path.parent != folder:
                path.replace(folder / name)
    shutil.rmtree(folder / _PENDING, ignore_errors=True)
