"""Slurm's notice that a job must stop, which is a signal to every process of the job, turned into a flag."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
NOTICE = "notice"  # the file that a supervisor creates in its control folder when it gets one of them
_SECONDS_FOR_SUPERVISOR = 2

has_come = False
_earlier_handlers: dict[int, Any] = {}


def is_slurm_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def _is_notice() -> bool:
    """Whether a signal was Slurm's, which reaches the supervisor too, and not one such as `Pool.terminate` sends."""
    if not (folder := os.environ.get("LUCIOLA_CONTROL_DIR")):
        return True
    deadline = time.monotonic() + _SECONDS_FOR_SUPERVISOR
    while not (is_there := os.access(f"{folder}/{NOTICE}", os.F_OK)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_there


def _die_of(number: int) -> None:
    loading = sys.modules.get("torch.utils.data")
    if loading is not None and loading.get_worker_info() is not None:
        os._exit(0)  # as PyTorch's own handler does
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


def _note(number: int, frame: FrameType | None) -> None:
    global has_come
    has_come = True
    if callable(earlier := _earlier_handlers.get(number)):
        earlier(number, frame)
    # A handler that the program has set since, and that calls this one, decides for itself.
    elif earlier == signal.SIG_DFL and signal.getsignal(number) is _note and not _is_notice():
        signal.signal(number, signal.SIG_DFL)
        _die_of(number)


def listen() -> None:
    """From now on the notice sets `has_come` instead of ending the process."""
    if _earlier_handlers:
        return
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("Under Slurm, call receive_suspend_command() once in the main thread before any other does.")
    _earlier_handlers.update({number: signal.signal(number, _note) for number in _SIGNALS})


def keep_listening_in_loaders() -> None:
    """For a loader's worker that was spawned, where PyTorch would set a handler that dies of the notice."""
    handling = sys.modules.get("torch.utils.data._utils.signal_handling")
    if (set_theirs := getattr(handling, "_set_worker_signal_handlers", None)) is None:
        return

    def set_all_but_ours() -> None:
        set_theirs()
        if signal.getsignal(signal.SIGTERM) is _note:  # Python has not seen the change
            signal.signal(signal.SIGTERM, _note)

    vars(handling)["_set_worker_signal_handlers"] = set_all_but_ours


@contextlib.contextmanager
def passed_on(workers: Sequence[BaseProcess]) -> Iterator[None]:
    """For a launcher, whose death would take its workers along before they have saved."""

    def pass_on(number: int, frame: FrameType | None) -> None:
        for worker in workers:
            if worker.pid is not None and worker.exitcode is None:
                os.kill(worker.pid, number)

    may_act = is_slurm_job() and threading.current_thread() is threading.main_thread()
    unhandled = [number for number in _SIGNALS if may_act and signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, pass_on)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def _await_signals(parent: int) -> None:
    global has_come
    while True:
        received = signal.sigwaitinfo(_SIGNALS)
        if received.si_signo == signal.SIGTERM and (received.si_pid == parent or not _is_notice()):
            _die_of(signal.SIGTERM)
            return
        has_come = True


def _shield_forked_child() -> None:
    """A loader's worker installs a handler that dies of the notice, and its death would stop the training loop.

    So a forked child blocks the signals, and only a SIGTERM that is not the notice, such as its parent's, ends it.
    """
    if _earlier_handlers:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_await_signals, args=(os.getppid(),), daemon=True, name="luciola-notice").start()


os.register_at_fork(after_in_child=_shield_forked_child)
