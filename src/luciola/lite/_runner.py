"""`ModelParallelRunner`: many requests at once, on one copy of the weights."""

import asyncio
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from luciola.lite._checks import check_path, check_type, printed, warn
from luciola.lite._config import load_config
from luciola.lite._context import Context, snapshot
from luciola.lite._cores import threads_of_runner
from luciola.lite._model import StrPath, original_path
from luciola.lite._providers import report_unused
from luciola.lite._queue import Request, RequestQueue
from luciola.lite._session import Recipe, Session
from luciola.lite._source import file_source
from luciola.lite._tensor import Tensor, TensorMeta
from luciola.lite._workers import Workers, batch_size_for

Inputs = Sequence[Tensor | np.ndarray]

_RETRY_SECONDS = 0.002


def _context_for_each_device(context: Context) -> list[Context]:
    if context.parallel.device_ids and set(context.target) == {"cpu"}:
        warn("parallel.device_ids is stored but has no effect: the target is the CPU.")
        return [context]
    contexts = []
    for device_id in dict.fromkeys(context.parallel.device_ids):
        contexts.append(snapshot(context))
        contexts[-1].gpu.device_id = contexts[-1].ascend.device_id = device_id
    return contexts or [context]


class ModelParallelRunner:
    """Worker threads behind a bounded queue. Every method may be called from any thread.

    Args:
        max_batch_size: Join up to this many waiting requests of equal shape along their first dimension. The model must
            treat each row on its own.
        max_wait_ms: How long a worker may wait for callers who are expected back, to fill a batch.
        queue_size: The most requests that wait. Further callers block.
    """

    def __init__(self, *, max_batch_size: int = 1, max_wait_ms: float = 2.0, queue_size: int = 1024) -> None:
        for name, count in (("max_batch_size", max_batch_size), ("queue_size", queue_size)):
            if check_type(name, count, int) < 1:
                raise ValueError(f"{name} must be 1 or more, but got {count}.")
        if not (isinstance(max_wait_ms, (int, float)) and 0 <= max_wait_ms <= 60_000):
            raise ValueError(f"max_wait_ms must be a number from 0 to 60000, but got {max_wait_ms!r}.")
        self.model_path_ = ""
        self._max_batch_size, self._max_wait_seconds, self._queue_size = max_batch_size, max_wait_ms / 1e3, queue_size
        self._built: tuple[Session, Workers] | None = None
        self._stop: Any = None

    def __str__(self) -> str:
        return printed({"model_path": self.model_path_})

    def _parts(self) -> tuple[Session, Workers]:
        if (built := self._built) is None:
            raise RuntimeError("The runner is closed, or not built. Call build_from_file first.")
        return built

    def build_from_file(self, model_path: StrPath, context: Context | None = None) -> None:
        """Load a model and start the workers. Requests that were made of an earlier model finish on that one."""
        path, context = check_path("model_path", model_path), snapshot(context)
        config = load_config(context.parallel.config_path, context.parallel._sections)
        source, contexts = file_source(path, original_path(config)), _context_for_each_device(context)
        threads = threads_of_runner(context.cpu, context.parallel.workers_num, len(contexts))
        if threads.workers < len(contexts):
            raise RuntimeError(f"{threads.workers} workers cannot use {len(contexts)} devices. Raise workers_num.")
        sessions = [
            Session(Recipe(source, own, config, threads.share(range(index, threads.workers, len(contexts)))))
            for index, own in enumerate(contexts)
        ]
        report_unused(context, config, set.intersection(*(set(session.providers) for session in sessions)))
        batch_size = batch_size_for(sessions[0], self._max_batch_size)
        queue = RequestQueue(self._queue_size, threads.workers, batch_size, self._max_wait_seconds)
        workers, stop_earlier = Workers(sessions, threads, queue), self._stop
        self._built, self._stop, self.model_path_ = (sessions[0], workers), weakref.finalize(self, workers.stop), path
        if stop_earlier:
            stop_earlier()

    @property
    def providers(self) -> list[str]:
        """ONNX Runtime's execution providers that are in use, in order of preference."""
        return list(self._parts()[0].providers)

    def get_inputs(self) -> list[Tensor]:
        """New tensors on each call, so that each caller can fill its own."""
        return [port.new_tensor() for port in self._parts()[0].inputs]

    def get_outputs(self) -> tuple[TensorMeta, ...]:
        return tuple(port.describe() for port in self._parts()[0].outputs)

    def _request(self, inputs: Inputs, outputs: list[Tensor] | None, *, copies: bool) -> tuple[RequestQueue, Request]:
        session, workers = self._parts()
        workers.report()
        arrays = session.arrays_of(inputs, copies=copies)
        session.check_outputs(outputs)
        return workers.queue, Request(arrays, outputs, tuple(array.shape for array in arrays))

    def predict(self, inputs: Inputs, outputs: list[Tensor] | None = None) -> list[Tensor]:
        """Run one request and wait for it. `outputs` are tensors to return the results in."""
        queue, request = self._request(inputs, outputs, copies=False)
        queue.put(request, None)
        return request.future.result()

    def submit(self, inputs: Inputs, *, timeout: float | None = None) -> Future[list[Tensor]]:
        """Queue a copy of a request. If the queue stays full for `timeout` seconds, raise TimeoutError."""
        queue, request = self._request(inputs, None, copies=True)
        queue.put(request, timeout)
        return request.future

    async def predict_async(self, inputs: Inputs) -> list[Tensor]:
        """`predict` for asyncio. It never blocks the loop, and cancelling it withdraws a request that still waits."""
        queue, request = self._request(inputs, None, copies=True)
        delay = _RETRY_SECONDS
        while True:
            try:
                queue.put(request, 0)
                break
            except TimeoutError:
                await asyncio.sleep(delay)
                delay = min(2 * delay, 25 * _RETRY_SECONDS)
        return await asyncio.wrap_future(request.future)

    def close(self) -> None:
        """Finish the requests that were made, and end the workers."""
        built, self._built = self._built, None
        if built is not None:
            self._stop()
            built[1].report()

    def __enter__(self) -> "ModelParallelRunner":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
