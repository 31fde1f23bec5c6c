import importlib
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

from luciola.client.remote import GlobalSession, SessionConfig
from tests.jobs import is_alive
from tests.ranks import wait_until

SOURCE = """
import os, time

def scale(x, plus=0):
    print("scaling", x)
    return FACTOR * x + plus

def fail(x):
    raise KeyError(x)

def linger():
    with open("pid", "w") as file:
        file.write(str(os.getpid()))
    time.sleep(600)

def span(_):
    began = time.monotonic()
    time.sleep(0.05)
    return began, time.monotonic()
"""
PLACES = {"fork": {}, "interpreter": {"inline": False}, "job": {"local": False}}


@pytest.fixture
def work(jobs, monkeypatch):
    Path("notebook_work.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(jobs.workspace)
    yield importlib.import_module("notebook_work")
    del sys.modules["notebook_work"]


def session_of(work, **config):
    session = GlobalSession({}, [work], SessionConfig(**config))
    with session.modules_globals():
        session.main_globals["FACTOR"] = 2
    return session


@pytest.fixture(params=PLACES)
def session(request, work):
    return session_of(work, **PLACES[request.param])


def test_values_output_edits_and_globals(session, work, jobs, capsys):
    stale = work.scale
    assert session.apply(stale, (3,), {"plus": 1}) == 7
    assert capsys.readouterr().out == "scaling 3\n"
    Path(work.__file__).write_text(SOURCE.replace("x + plus", "x - plus"))
    session.main_globals["FACTOR"] = 10
    assert session.starmap(stale, [(3, 1), (4, 1)]) == [5, 7]
    assert session.apply(stale, (3,), renew_global_var=True, stdout=False) == 30
    assert capsys.readouterr().out == ""
    assert not any(path.is_dir() for path in (jobs.home / "calls").iterdir())


def test_an_error_keeps_its_class_and_its_remote_traceback(session, work):
    with pytest.raises(KeyError, match="lost") as caught:
        session.apply(work.fail, ("lost",))
    assert f'File "{work.__file__}", line 9, in fail' in str(caught.value.__cause__)
    with pytest.raises(RuntimeError, match=r"without an answer.*status 3"):
        session.apply(os._exit, (3,))


def test_a_timeout_kills_the_call(session, work):
    result = session.apply_async(work.linger)
    pid = wait_until(lambda: Path("pid").exists() and Path("pid").read_text(), "the call to start")
    assert not result.ready()
    with pytest.raises(TimeoutError):
        result.get(timeout=0)
    wait_until(lambda: not is_alive(pid), "the call to be killed")


def test_a_package_is_one_process_with_a_pool(session, work):
    answers = session.package(lambda x: (x * x, os.getppid()), range(4))
    assert [square for square, _ in answers] == [0, 1, 4, 9]
    assert len({parent for _, parent in answers} - {os.getpid()}) == 1
    assert session.starpackage_async(work.scale, [(1, 1)]).get(stdout=False) == [3]


def test_only_a_fork_sees_this_process(work):
    for inline in (True, False):
        results = session_of(work).map_async(lambda name: name in sys.modules, ["pytest"], inline=inline)
        assert [result.get() for result in results] == [inline]


def test_the_process_limit(work):
    spans = session_of(work, process_limit=1).map(work.span, range(3))
    assert spans[0][1] < spans[1][0] < spans[1][1] < spans[2][0]


def test_a_fork_can_use_openmp_after_its_parent(work):
    def total():
        torch.set_num_threads(2)
        return torch.ones(1 << 22).sum().item()

    threads = torch.get_num_threads()
    try:
        assert total() == session_of(work).apply_async(total).get(timeout=120)
    finally:
        torch.set_num_threads(threads)


def test_saved_globals_come_back_and_a_foreign_file_needs_trust(work):
    path, session = session_of(work).save_global_vars(), GlobalSession({}, [work])
    work.FACTOR = None
    with pytest.raises(ValueError, match="trust=True"):
        session.load_global_vars(shutil.copy(path, "copy"))
    session.load_global_vars(path)
    assert session.main_globals["FACTOR"] == work.FACTOR == 2
    with pytest.raises(TypeError, match="one Python file"):
        GlobalSession({}, [time])


def test_a_jobs_option_warns_in_a_local_call(work):
    with pytest.warns(UserWarning, match="priority has no effect on this machine"):
        assert session_of(work).apply(work.scale, (1,), priority=0) == 2
