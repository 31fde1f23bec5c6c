"""Problems with files that the user can act on."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO


class DumpError(Exception):
    """A dump or a report cannot be read or written. The message names the file."""


def cannot_write(path: object, error: OSError) -> DumpError:
    return DumpError(f"Cannot write {path}: {error.strerror or error}. Free some space or choose another folder.")


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[IO[str]]:
    """A text file that appears at `path` only once it is complete."""
    if path.is_dir():
        raise DumpError(f"{path} is a folder. Give the name of a file to write.")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
