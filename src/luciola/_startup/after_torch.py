"""Acting once PyTorch is imported. Importing it at once would come before a script sets its variables."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from luciola._startup import find_elsewhere


class _TorchWatcher:
    def __init__(self) -> None:
        self.actions: list[Callable[[], None]] = []

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = find_elsewhere(name, self) if name == "torch" else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                for action in self.actions:
                    action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_watcher = _TorchWatcher()


def when_torch_is_imported(action: Callable[[], None]) -> None:
    if "torch" in sys.modules:
        action()
        return
    _watcher.actions.append(action)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
