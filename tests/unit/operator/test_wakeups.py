import asyncio
import threading

from quantcal_operator.wakeups import Wakeups


async def until_idle():
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=5)


def test_wakeups_during_a_pass_fold_into_one_more_and_other_jobs_go_on():
    passes, started, other_ran = [], threading.Event(), threading.Event()

    def run_pass(namespace, name):
        if name == "slow":
            started.set()
            other_ran.wait(5)
        passes.append(name)
        other_ran.set()

    async def scenario():
        wakeups = Wakeups(run_pass)
        wakeups.wake("team", "slow")
        await asyncio.to_thread(started.wait, 5)
        for name in ["slow"] * 10 + ["other"]:
            wakeups.wake("team", name)
        await until_idle()

    asyncio.run(scenario())
    assert passes == ["other", "slow", "slow"]


def test_a_pass_is_repeated_after_an_error_and_when_due_until_the_job_rests():
    answers = [ConnectionError(), 0.01, None, "never asked for"]

    def run_pass(namespace, name):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    async def scenario():
        Wakeups(run_pass, first_backoff_seconds=0.01).wake("team", "job")
        await until_idle()

    asyncio.run(scenario())
    assert answers == ["never asked for"]
