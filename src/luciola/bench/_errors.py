"""Problems that the user can act on."""

import importlib.util

from luciola._messages import how_to_install


class BenchError(Exception):
    """A measurement could not be made. The message says why, and stands without a traceback."""


class NotOffered(BenchError):
    """The model has no such variant."""


def require_extra(extra: str, package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise BenchError(f"{purpose} needs the package {package}. {how_to_install(extra)}")


def summarize(error: BaseException) -> str:
    """An exception's type and the first paragraph of its message, on one line."""
    paragraph = " ".join(str(error).strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {paragraph}" if paragraph else type(error).__name__
