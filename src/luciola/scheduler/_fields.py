"""Reading a YAML mapping key by key, with errors that name the key and what was expected."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from luciola._messages import suggestion
from luciola.scheduler._codes import JobError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 32, 50_000
_REQUIRED: Any = object()


def read_yaml(source: Path | str) -> Any:
    """Parse a file, or text."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> Any:
            node, seen = super().compose_mapping_node(anchor), set()
            for key, value in (pair for pair in node.value if isinstance(pair[0].value, str)):
                if key.value in seen:
                    raise JobError(f"The key {key.value!r} is given twice; see line {key.start_mark.line + 1}.")
                seen.add(key.value)
                if key.value == "environments" and isinstance(value, yaml.MappingNode):
                    for scalar in (part for pair in value.value for part in pair if part.tag.endswith(":bool")):
                        scalar.tag = "tag:yaml.org,2002:str"  # or NO would become False
            return node

        def flatten_mapping(self, node: Any) -> None:
            super().flatten_mapping(node)
            if len(node.value) > MAX_VALUES:  # merges of merges grow exponentially
                raise JobError(f"{name} may hold {MAX_VALUES:,} values, but has more.")

        def construct_number(self, node: Any) -> Any:
            # YAML would turn the version 1.10 into 1.1, the id 010 into 8, and the time 1:30 into 90.
            value = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
            return value if str(value) == node.value else node.value

    for tag in ("int", "float"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", Loader.construct_number)
    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
    name = str(source) if isinstance(source, Path) else "The configuration"
    try:
        if isinstance(source, Path):
            with open(source, "rb") as file:
                content = file.read(MAX_BYTES + 1)
        else:
            content = source.encode()
        if len(content) > MAX_BYTES:
            raise JobError(f"{name} is larger than 1 MiB.")
        return yaml.load(content, Loader)
    except OSError as error:
        raise JobError(f"Cannot read {name}: {error.strerror}.") from None
    except RecursionError:
        raise JobError(f"{name} nests more than {MAX_DEPTH} deep.") from None
    except JobError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # the latter for a number of thousands of digits
        raise JobError(f"{name} is not valid YAML: {error}") from None


def plain(value: Any, name: str) -> Any:
    """A copy of `value` that JSON can hold."""
    count = 0

    def copy(item: Any, key: str, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise JobError(f"{name} may nest {MAX_DEPTH} deep and hold {MAX_VALUES:,} values, but has more.")
        if isinstance(item, Mapping):
            return {str(k): copy(v, f"{key}.{k}".lstrip("."), depth + 1) for k, v in item.items()}
        if isinstance(item, (list, tuple)):
            return [copy(entry, key, depth + 1) for entry in item]
        if isinstance(item, Path):
            return str(item)
        if hasattr(item, "tolist"):  # NumPy's and PyTorch's values
            return copy(item.tolist(), key, depth + 1)
        if item is None or isinstance(item, (str, int, float)):
            return item
        raise JobError(f"{key or name} must be text, a number, a list or a mapping, not a {type(item).__name__}.")

    return copy(value, "", 0)


class Fields:
    def __init__(self, values: Any, path: str = "") -> None:
        if values is not None and not isinstance(values, dict):
            raise JobError(f"{path or 'The configuration'} must be a mapping of keys to values, not {values!r:.60}.")
        self.unread = dict(values or {})
        self._prefix = f"{path}." if path else ""
        self._known: list[str] = []

    def take(self, key: str, default: Any, expected: str, accepts: Callable[[Any], bool]) -> Any:
        self._known.append(key)
        value = self.unread.pop(key, None)
        if value is None and default is _REQUIRED:
            misspelt = next((f" Is {other!r} meant for it?" for other in self.unread if suggestion(key, [other])), "")
            raise JobError(f"{self._prefix}{key} is missing. It must be {expected}.{misspelt}")
        if value is not None and not accepts(value):
            raise JobError(f"{self._prefix}{key} must be {expected}, not {value!r:.60}.")
        return default if value is None else value

    def text(self, key: str, default: Any = _REQUIRED) -> str:
        return str(self.take(key, default, "text", is_text))

    def texts(self, key: str) -> list[str]:
        values = self.take(key, [], "a list of texts", lambda item: isinstance(item, list) and all(map(is_text, item)))
        return list(map(str, values))

    def choice(self, key: str, *choices: Any) -> Any:
        """The first choice is the default."""
        return self.take(key, choices[0], " or ".join(map(repr, choices)), lambda value: value in choices)

    def flag(self, key: str) -> bool:
        return bool(self.take(key, False, "true or false", lambda value: isinstance(value, bool)))

    def whole(self, key: str, default: int, least: int = 0, most: int = 10**6) -> int:
        def accepts(value: Any) -> bool:
            return least <= _as_number(value, int) <= most

        return int(self.take(key, default, f"a whole number from {least} to {most}", accepts))

    def amount(self, key: str, default: float, unit: str) -> float:
        expected = f"a number of {unit}, 0 or more"
        value = float(self.take(key, default, expected, lambda value: 0 <= _as_number(value, float) < 1e12))
        return int(value) if value.is_integer() else value

    def section(self, key: str) -> "Fields":
        self._known.append(key)
        return Fields(self.unread.pop(key, None), self._prefix + key)

    def refuse_the_rest(self) -> None:
        for key in self.unread:
            advice = self.suggest(key) or f" The keys there are {', '.join(self._known)}."
            raise JobError(f"{self._prefix}{key:.60} is not a known key.{advice}")

    def suggest(self, key: str) -> str:
        return suggestion(key[:60], self._known)


def _as_number(value: Any, kind: type) -> float:
    try:
        return kind(str(value))
    except ValueError:
        return math.nan


def is_text(value: Any) -> bool:
    """Numbers count, since YAML reads a name such as 202111 as one."""
    return type(value) in (int, float) or (isinstance(value, str) and "\0" not in value)
