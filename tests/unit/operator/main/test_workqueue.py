import asyncio
import threading
import time

from quantcal_operator.main.workqueue import WorkQueue


async def until_idle():
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=5)


def test_adds_during_a_reconcile_cause_one_more_and_other_jobs_go_on():
    reconciles, started, other_ran = [], threading.Event(), threading.Event()

    def reconcile(namespace, name):
        if name == "slow":
            started.set()
            other_ran.wait(5)
        reconciles.append(name)
        other_ran.set()

    async def scenario():
        queue = WorkQueue(reconcile)
        queue.add("team", "slow")
        await asyncio.to_thread(started.wait, 5)
        for name in ["slow"] * 10 + ["other"]:
            queue.add("team", name)
        await until_idle()

    asyncio.run(scenario())
    assert reconciles == ["other", "slow", "slow"]


def test_a_reconcile_is_repeated_after_an_error_and_when_due_until_the_job_rests():
    answers = [ConnectionError(), 0.01, None, "never asked for"]

    def reconcile(namespace, name):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    async def scenario():
        WorkQueue(reconcile, first_backoff_seconds=0.01).add("team", "job")
        await until_idle()

    asyncio.run(scenario())
    assert answers == ["never asked for"]


def test_stopping_waits_for_the_running_reconcile_and_names_the_jobs_that_are_not_at_rest():
    ended = []

    def reconcile(namespace, name):
        time.sleep(0.1 if name == "busy" else 0)
        ended.append(name)
        return None if name == "done" else 60

    async def scenario():
        queue = WorkQueue(reconcile)
        for name in ("done", "waiting"):
            queue.add("team", name)
        while len(ended) < 2:
            await asyncio.sleep(0.01)
        queue.add("team", "busy")
        await asyncio.sleep(0.05)
        return await queue.stop(), ended[2:]

    assert asyncio.run(scenario()) == ([("team", "waiting"), ("team", "busy")], ["busy"])
