"""A Celery application whose broker and result backend are the node at AMQP_URL. As a script, it calls its tasks."""

import os

from celery import Celery

TIMEOUT = 60

app = Celery("celery_app", broker=os.environ["AMQP_URL"], backend="rpc://")
app.conf.worker_prefetch_multiplier = 1


@app.task(name="add")
def add_numbers(left, right):
    return left + right


if __name__ == "__main__":
    # The worker holds these unacked, and so must raise the prefetch limit of its running consumer to get the rest.
    for _ in range(3):
        add_numbers.apply_async((0, 0), countdown=3600)
    print(add_numbers.delay(2, 3).get(timeout=TIMEOUT))
    print(add_numbers.apply_async(("a", "b"), expires=600, priority=3).get(timeout=TIMEOUT))
    print(app.control.ping(timeout=TIMEOUT, limit=1))
