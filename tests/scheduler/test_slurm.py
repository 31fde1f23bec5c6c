import asyncio
import json
import shutil
from pathlib import Path

import pytest

from luciola.client import JobError
from luciola.scheduler._codes import Stop
from tests.jobs import WAITER

pytestmark = pytest.mark.slurm


def test_a_job_that_dies_of_the_notice_is_requeued_without_using_a_retry(slurm_jobs):
    jobs = slurm_jobs
    job = jobs.started(jobs.submit(WAITER, resource__node_count=2, options__retries=0))
    jobs.succeeded(jobs.submit("touch go", priority=50))
    assert jobs.succeeded(job).stop_code_list == [Stop.INTERRUPT, Stop.STOP]


def test_scancel_is_final_whether_the_job_runs_or_waits(slurm_jobs):
    jobs = slurm_jobs
    running = jobs.started(jobs.submit(WAITER, resource__node_count=2))
    waiting = jobs.submit(WAITER)
    for job in (waiting, running):
        jobs.slurm("scancel", job.slurm_id)
        assert jobs.finished(job).worker_status == "stopped"


def test_priorities_choose_partitions(slurm_jobs):
    jobs = slurm_jobs
    running = jobs.started(jobs.submit(WAITER, resource__node_count=2))
    waiting = jobs.submit("touch go", priority="HIGH")
    assert jobs.slurm("squeue", "-h", "-j", waiting.slurm_id, "-o", "%P") == "low"
    assert not asyncio.run(running.set_priority(50))
    assert asyncio.run(waiting.set_priority(50))
    jobs.succeeded(waiting)
    nodes = json.loads(jobs.command("nodes", "--json").stdout)["nodes"]
    assert [(node["name"], sorted(node["partitions"])) for node in nodes] == [
        (n, ["high", "low"]) for n in ("n1", "n2")
    ]


def test_what_sbatch_refuses_leaves_no_record(slurm_jobs):
    with pytest.raises(JobError, match=r"sbatch failed.*feature"):
        slurm_jobs.submit("true", resource__group="a100")
    assert json.loads(slurm_jobs.command("list", "--json").stdout)["total"] == 0


def test_every_process_of_an_old_script_outlives_the_notice(slurm_jobs):
    jobs = slurm_jobs
    shutil.copy(Path(__file__).with_name("polling_job.py"), ".")
    job = jobs.submit("[ -e training ] || { source haienv 202111; python polling_job.py; }")
    jobs.made(job, "training")
    jobs.succeeded(jobs.submit("true", priority=50, resource__node_count=2))
    assert Path("saved").exists(), jobs.log(job)
    assert jobs.succeeded(job).stop_code_list == [Stop.INTERRUPT, Stop.STOP]


def test_a_program_can_still_terminate_its_children(slurm_jobs):
    program = """
        import multiprocessing, threading
        def wait(ready):
            ready.set()
            threading.Event().wait(120)
        if __name__ == "__main__":
            for context in map(multiprocessing.get_context, ("fork", "spawn", "forkserver")):
                child = context.Process(target=wait, args=(ready := context.Event(),))
                child.start(), ready.wait(), child.terminate(), child.join()
                print(child.exitcode)
    """
    assert slurm_jobs.lines(slurm_jobs.succeeded(slurm_jobs.submit(program, ".py"))) == ["-15"] * 3
