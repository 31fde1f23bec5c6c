"""Makes Triton's interpreter several times as fast, without changing what it computes."""


def patch_once_per_launch():
    """It swaps the language's builtins for its own at every call of a device function, though they stay swapped."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_unless_done(function):
        if (module := function.__globals__["__name__"]) not in patched:
            patched.add(module)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_unless_done, launch_afresh
