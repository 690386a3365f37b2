"""Queues a job for a model that has priority levels or queue timeouts. Runs on the event loop."""

from tensorgate.contract import QueuePolicy, QueueRules
from tensorgate.engine.queue import Job, JobQueue
from tensorgate.errors import InvalidInput, Unavailable
from tensorgate.util.text import quote


def put_by_priority(queue: JobQueue, job: Job, rules: QueueRules, model: str) -> None:
    level = job.request.priority
    if level < 0 and rules.levels:
        raise InvalidInput(f'"priority" must be a whole number from 1 to {rules.levels}')
    job.rank = level = level if 0 < level <= rules.levels else rules.default_level
    policy = rules.policies.get(level, rules.default_policy)
    if not queue.put_by_rank(job, policy.max_size):
        raise Unavailable(
            f"model {quote(model)} has {policy.max_size} requests of this priority waiting, "
            "which is its limit (max_queue_size); try again shortly"
        )
    if policy.timeout_s:
        loop = job.future.get_loop()
        timer = loop.call_later(policy.timeout_s, _time_out, queue, job, policy, model)
        job.future.add_done_callback(lambda _: timer.cancel())


def _time_out(queue: JobQueue, job: Job, policy: QueuePolicy, model: str) -> None:
    if not queue.withdraw(job) or job.future.done():
        return
    if policy.delays:
        job.rank += 0.5
        queue.put_by_rank(job)
        queue.announce()
    else:
        limit = f"{policy.timeout_s:g} s (default_timeout_microseconds)"
        job.future.set_result(
            Unavailable(f"the request waited for model {quote(model)} for {limit}")
        )
