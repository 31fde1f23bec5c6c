import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

from luciola import lite
from tests.lite.models import WEIGHT, first, lookup, two_layers, write


def started(path, workers=1, **options):
    runner, context = lite.ModelParallelRunner(**options), lite.Context()
    context.parallel.workers_num, context.cpu.thread_num = workers, 1
    runner.build_from_file(path, context)
    return runner


def tokens(*ids):
    return [np.array([ids])]


def held_up(runner):
    """Keep the only worker busy until the event is set. A future's callbacks run in the worker."""
    entered, release, caller = threading.Event(), threading.Event(), threading.current_thread()
    while not entered.wait(0.05):
        future = runner.submit(tokens(0))
        future.add_done_callback(lambda _: threading.current_thread() is caller or entered.set() or release.wait(60))
        future.result()
    return release


def batch_size(future):
    return future.result()[1].get_data_to_numpy().flat[0] - 10_000


@pytest.fixture
def path(tmp_path):
    return lookup(tmp_path / "m")


@pytest.mark.parametrize("max_batch_size", [1, 8])
def test_each_of_many_callers_gets_its_own_answer(path, max_batch_size):
    def call(seed):
        (tensor,), ids = (
            runner.get_inputs(),
            np.random.default_rng(seed).integers(64, size=(1 + seed % 2, 1 + seed % 3)),
        )
        tensor.set_data_from_numpy(ids)
        return first(runner.predict([tensor])), WEIGHT[ids]

    with started(path, 3, max_batch_size=max_batch_size, queue_size=5) as runner, ThreadPoolExecutor(16) as pool:
        for found, expected in list(pool.map(call, range(1000))):
            np.testing.assert_array_equal(found, expected)


def test_only_equal_shapes_are_joined_and_a_bad_request_fails_alone(path):
    with started(path, max_batch_size=3) as runner:
        release = held_up(runner)
        requests = [
            tokens(1),
            tokens(1, 2),
            tokens(2),
            tokens(3),
            tokens(4),
            tokens(5, 6),
            tokens(7, 8, 9),
            tokens(7, 8, 99),
        ]
        futures = [runner.submit(request) for request in requests]
        requests[0][0][:] = 63  # it was copied
        release.set()
        assert [batch_size(future) for future in futures[:-1]] == [3, 2, 3, 3, 1, 2, 1]
        np.testing.assert_array_equal(first(futures[0].result())[0], WEIGHT[[1]])
        with pytest.raises(RuntimeError, match="out of data bounds"):
            futures[-1].result()


def test_a_model_that_mixes_rows_is_not_batched(tmp_path):
    with started(lookup(tmp_path / "m", mixes_rows=True), max_batch_size=4) as runner:
        release = held_up(runner)
        futures = [runner.submit(tokens(number)) for number in range(4)]
        release.set()
        assert all((first(future.result()) == 1).all() for future in futures)
        with pytest.warns(RuntimeWarning, match="Batching is now off"):
            runner.predict(tokens(1))
    with pytest.raises(RuntimeError, match=r"'x' has the shape \[1, 64\]"):
        started(two_layers(tmp_path / "static", batch=1), max_batch_size=2)


def test_the_queue_is_bounded_and_closing_finishes_it(path):
    runner = started(path, queue_size=2)
    release = held_up(runner)
    kept, withdrawn = runner.submit(tokens(1)), runner.submit(tokens(2))
    with pytest.raises(TimeoutError, match="queue_size"):
        runner.submit(tokens(3), timeout=0.01)
    assert withdrawn.cancel()
    release.set()
    runner.close()
    assert kept.done()
    with pytest.raises(RuntimeError, match="closed"):
        runner.predict(tokens(1))


def test_asyncio_waits_for_room_without_blocking_the_loop(path):
    async def main():
        release = held_up(runner)
        tasks = [asyncio.create_task(runner.predict_async(tokens(number))) for number in range(20)]
        await asyncio.sleep(0.02)
        release.set()
        return await asyncio.gather(*tasks)

    with started(path, queue_size=2, max_batch_size=2) as runner:
        np.testing.assert_array_equal([first(result)[0, 0] for result in asyncio.run(main())], WEIGHT[:20])


def test_a_forgotten_runner_ends_its_threads(path):
    before = threading.active_count()
    started(path, 2).predict(tokens(1))
    gc.collect()
    assert threading.active_count() == before


def test_workers_that_do_not_fit(path):
    with pytest.raises(RuntimeError, match="five for each core"):
        started(path, 100_000)
    context = lite.Context()
    context.parallel.workers_num, context.cpu.thread_num, context.cpu.thread_affinity_core_list = 2, 2, [0]
    with pytest.raises(RuntimeError, match="need 4"):
        lite.ModelParallelRunner().build_from_file(path, context)


def test_a_model_that_scales_by_its_batch_is_not_batched(tmp_path):
    nodes = [
        helper.make_node("Cast", ["ids"], ["real"], to=TensorProto.FLOAT),
        helper.make_node("DynamicQuantizeLinear", ["real"], ["bytes", "scale", "zero"]),
        helper.make_node("DequantizeLinear", ["bytes", "scale", "zero"], ["y"]),
    ]
    path = write(tmp_path / "m", nodes, {"ids": (TensorProto.INT64, ["n", 1])}, {"y": (TensorProto.FLOAT, ["n", 1])})
    with pytest.warns(RuntimeWarning, match="calibration_inputs"):
        runner = started(path, max_batch_size=2)
    with runner:
        release = held_up(runner)
        futures = [runner.submit(tokens(number)) for number in (100, 101, 100, 1_000_000)]
        release.set()
        assert [first(future.result()).item() for future in futures] == pytest.approx([100, 101, 100, 1_000_000])
