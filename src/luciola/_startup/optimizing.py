"""`--optimize`: every module of the process behaves as if it had been given to `optimize`, and none is changed.

Whether a module takes part depends on nothing that can change between forward and a checkpoint's recomputation.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from luciola._startup import find_elsewhere


def _register_hooks() -> None:
    from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

    from luciola._compiling import is_under_compiler

    # It may be one of Luciola's own modules that is importing PyTorch, so the rest has to wait for the first call.
    def enter(module: Any, args: Any) -> None:
        if not is_under_compiler():
            from luciola.nn._unhooked import enter_unhooked

            enter_unhooked(module, sys._getframe(1))

    def leave(module: Any, args: Any, result: Any) -> None:
        if not is_under_compiler():
            from luciola.nn._unhooked import leave_unhooked

            leave_unhooked(module)

    register_module_forward_pre_hook(enter)
    register_module_forward_hook(leave, always_call=True)


class _TorchWatcher:
    """Importing PyTorch at once would come before a script sets its variables or its environment."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = find_elsewhere(name, self) if name == "torch" else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                _register_hooks()

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def when_torch_is_imported() -> None:
    if "torch" in sys.modules:
        _register_hooks()
    else:
        sys.meta_path.insert(0, _TorchWatcher())
