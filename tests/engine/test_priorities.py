"""What becomes of a job whose time in the queue runs out."""

import asyncio
import math

from tensorgate.contract import QueuePolicy, QueueRules, Request
from tensorgate.engine.priorities import put_by_priority
from tensorgate.engine.queue import Job, JobQueue


def test_a_delayed_job_goes_behind_its_own_level_only():
    async def order():
        queue, rules = JobQueue(), QueueRules(2, 1, QueuePolicy(0, 1e-6, delays=True), {})

        def put(name, priority):
            request = Request({}, (), id=name, priority=priority)
            job = Job(request, asyncio.get_running_loop().create_future(), math.inf, 0)
            put_by_priority(queue, job, rules, "m")
            return job

        delayed = put("delayed", 1)
        while delayed.rank == 1:  # noqa: ASYNC110
            await asyncio.sleep(0)
        put("low", 2)
        put("fresh", 1)
        return [job.request.id for job in queue.take_all()]

    assert asyncio.run(order()) == ["fresh", "delayed", "low"]
