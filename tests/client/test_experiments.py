import asyncio
from pathlib import Path

import pytest

from luciola import client
from luciola.scheduler._codes import Stop
from tests.jobs import WAITER

run = asyncio.run


def test_finding_filtering_and_tagging(jobs):
    good, bad, odd = (
        jobs.finished(jobs.submit(program, name=name))
        for name, program in [("good", "true"), ("bad", "false"), ("100%'; --", "true")]
    )

    def names(page=1, size=10, **filters):
        total, found = run(client.get_experiments(page, size, **filters))
        return total, [job.nb_name for job in found]

    assert run(client.get_experiment(name="bad", id=good.id)) == good
    assert run(client.get_experiment("bad", chain_id=good.chain_id)) == bad
    assert names(2, 2) == (3, ["good"])
    assert names(nb_name_pattern="%'") == (1, [odd.nb_name])
    assert names(worker_status_list=["failed"]) == (1, ["bad"])
    assert names(task_type_list=["background"]) == (0, [])
    run(good.tag_task("star"))
    run(bad.tag_task("x"))
    assert (names(only_star=True), names(tag_list=["x", "y"])) == ((1, ["good"]), (1, ["bad"]))
    run(good.untag_task("star"))
    assert not jobs.now(good).star
    for keywords in ({}, {"name": "nobody"}, {"id": 99}):
        with pytest.raises(client.JobError):
            run(client.get_experiment(**keywords))
    with pytest.raises(TypeError, match="'nmae'"):
        run(client.get_experiment(nmae="good"))


def test_logs_come_in_parts_and_a_job_can_be_run_again(jobs):
    job = jobs.submit(f'echo "ping $RANK é"; {WAITER}; [ $RANK = 0 ] || echo ping', resource__node_count=2)
    jobs.until(job, lambda _: "é\n" in jobs.log(job, 1))
    first = run(job.log_ng(1))
    Path("go").touch()
    jobs.succeeded(job)
    text, *codes = run(job.log(1, first["last_seen"], with_code=True))
    assert (text.partition("] ")[2], codes) == ("ping\n", [0, Stop.STOP])
    assert run(job.search_in_global("ping")) == [1, 2]
    assert f"Attempt {job.id} succeeded" in run(job.sys_log())
    with pytest.raises(client.JobError, match="from 0 to 1"):
        run(job.log(2))
    again = jobs.succeeded(run(job.rerun()))
    assert (again.config_json, again.chain_id == job.chain_id) == (job.config_json, False)


def test_a_restart_waits_for_its_delay_and_restores_the_priority(jobs):
    jobs.configure(grace_seconds=0)
    job = jobs.started(jobs.submit(WAITER, priority=20))
    assert run(job.set_priority(40))
    assert jobs.now(job).priority == 40
    run(job.suspend(restart_delay=600))
    jobs.until(job, lambda found: found.chain_status == "suspended")
    jobs.succeeded(jobs.submit("true", resource__node_count=2, priority=0))
    assert (jobs.now(job).chain_status, jobs.now(job).priority) == ("suspended", 20)
    run(job.stop("fail"))
    assert jobs.now(job).stop_code_list == [Stop.INTERRUPT, Stop.MANUAL_FAILED]
    assert not run(job.set_priority(40))


def test_the_older_spelling_creates_an_experiment_too(jobs):
    job = run(client.create_experiment_v2(jobs.document("echo hello", name="greeting")))
    assert (type(job), job.nb_name) == (client.Experiment, "greeting")
    assert jobs.lines(jobs.succeeded(job)) == ["hello"]
