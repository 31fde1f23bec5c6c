"""The threads that serve a runner's queue."""

import threading
from collections.abc import Sequence

import numpy as np

from luciola.lite._checks import warn
from luciola.lite._cores import Threads, bound_to
from luciola.lite._queue import Request, RequestQueue
from luciola.lite._session import Session
from luciola.lite._tensor import OPEN

Outcome = list[np.ndarray] | Exception
# Well above what another order of summing does in fp16, and well below what mixing requests does.
_MAX_BATCHING_ERROR = 0.02


def batch_size_for(session: Session, wanted: int) -> int:
    if wanted == 1:
        return 1
    for port in (*session.inputs, *session.outputs):
        if port.shape is not None and port.shape[:1] != [OPEN]:
            raise RuntimeError(
                f"Batching needs the first size of every input and output to be open, but {port.name!r} has the shape "
                f"{port.shape}. Export the model with a dynamic batch size, or leave max_batch_size at 1."
            )
    if any(name.startswith("DynamicQuantize") for name in session.operators):
        warn(
            "Batching is off for this model: it takes its int8 scales from the whole batch, so one request with large "
            "values would spoil the others' results. Export it with calibration_inputs."
        )
        return 1
    return wanted


def _is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape:
        return False
    left, right = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (found, expected))
    return bool(np.linalg.norm(left - right) <= _MAX_BATCHING_ERROR * np.linalg.norm(right))


def _alone(session: Session, request: Request) -> Outcome:
    try:
        return session.run(request.arrays)
    except Exception as error:
        return error


class Workers:
    """Worker i runs `sessions[i % len(sessions)]`. ONNX Runtime releases the GIL, and its sessions are reentrant."""

    def __init__(self, sessions: Sequence[Session], threads: Threads, queue: RequestQueue) -> None:
        self.queue = queue
        self._was_checked = self._is_batching_proven = False
        self._objection: str | None = None
        self._threads = [
            threading.Thread(
                target=self._serve,
                args=(sessions[index % len(sessions)], threads.core_of(index)),
                name=f"luciola-lite-{index}",
                daemon=True,  # the runner ends them at exit, which comes after Python has joined the others
            )
            for index in range(threads.workers)
        ]
        for thread in self._threads:
            thread.start()

    def report(self) -> None:
        """Give a worker's warning in a caller's thread, where a filter may turn it into an error."""
        objection, self._objection = self._objection, None
        if objection:
            warn(f"Batching is now off for this model, because {objection}.")

    def stop(self) -> None:
        self.queue.close()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _serve(self, session: Session, cores: Sequence[int]) -> None:
        with bound_to(cores):
            while self._serve_one(session):
                pass

    def _serve_one(self, session: Session) -> bool:
        taken = self.queue.take()
        batch = [request for request in taken if request.future.set_running_or_notify_cancel()]
        outcomes = self._together(session, batch) if len(batch) > 1 else None
        outcomes = outcomes or [_alone(session, request) for request in batch]
        self.queue.finish(len(taken))
        for request, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Exception):
                request.future.set_exception(outcome)
            else:
                request.future.set_result(session.tensors_of(outcome, request.outputs))
        return bool(taken)

    def _together(self, session: Session, batch: list[Request]) -> list[Outcome] | None:
        """None if the requests have to run one by one, so that a bad one fails alone."""
        sizes = {shape[:1] for shape in batch[0].shapes}
        if len(sizes) != 1 or sizes == {()}:
            return None
        try:
            joined = session.run([np.concatenate(arrays) for arrays in zip(*(r.arrays for r in batch), strict=True)])
        except Exception:
            return None
        (rows,) = sizes.pop()
        if any(array.shape[:1] != (rows * len(batch),) for array in joined):
            self._stop_batching("its outputs do not have one row for each row of its inputs")
            return None
        parts = [[array[index * rows :][:rows].copy() for array in joined] for index in range(len(batch))]
        if not self._is_batching_proven:
            # Copies of one request would pass a model that mixes rows.
            is_varied = not all(all(map(np.array_equal, request.arrays, batch[0].arrays)) for request in batch[1:])
            if is_varied or not self._was_checked:
                ends = [(parts[index], _alone(session, batch[index])) for index in (0, -1)]
                if not all(isinstance(own, list) and all(map(_is_close, part, own)) for part, own in ends):
                    self._stop_batching("a request's result depends on the others in its batch")
                    return None
                self._was_checked, self._is_batching_proven = True, is_varied
        return list(parts)

    def _stop_batching(self, reason: str) -> None:
        self.queue.max_batch_size, self._objection = 1, reason
