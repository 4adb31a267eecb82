import os
import signal
import time

import pydantic
from celery import Celery
from celery_batches import Batches
from celery_once import QueueOnce
from celery_singleton import Singleton

import failwell


class Order(pydantic.BaseModel):
    item: str
    count: int


class AccessRevokedError(Exception):
    pass


def build(url, diary):
    app = Celery("addons", broker=url, backend=url, set_as_current=False)
    failwell.install(app)
    app.conf.update(
        failwell_lease="2s",
        worker_lost_wait=0.2,
        worker_send_task_events=True,
        # celery-batches fills a batch from what the worker has prefetched.
        worker_prefetch_multiplier=8,
        ONCE={"backend": "celery_once.backends.Redis", "settings": {"url": url}},
        singleton_backend_url=url,
        redbeat_redis_url=url,
        beat_max_loop_interval=0.2,
        beat_schedule={"tick": {"task": "tick", "schedule": 0.2}},
    )

    def task(**options):
        return lambda function: app.task(function, name=function.__name__, shared=False, **options)

    def behave(task, how):
        diary.write(task.request.id, "start")
        if how == "stop":
            raise failwell.Stop("nothing to do")
        if how == "declared":
            raise AccessRevokedError("by the user")
        if how == "fail":
            raise ValueError("it broke")
        if how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        while how == "hang":
            time.sleep(0.05)
        return how

    @task(bind=True, stop_on=(AccessRevokedError,))
    def act(self, how):
        return behave(self, how)

    @task(bind=True)
    def log_in(self, how, password):
        return behave(self, how)

    @task(bind=True)
    def bill(self, name):
        diary.write(name, "bill", id=self.request.id)
        return behave(self, "succeed" if diary.is_set(name, "mended") else "fail")

    @task(base=QueueOnce, once={"keys": ["name"]})
    def once(name, how):
        diary.wait_until_set(name, "go")
        return behave(once, how)

    class Watched(Singleton):
        def on_failure(self, exc, task_id, *args):
            diary.write(task_id, "on_failure")
            super().on_failure(exc, task_id, *args)

    @task(base=Watched)
    def single(name, how):
        return behave(single, how)

    @task()
    def loop():
        for item in failwell.each(range(12), max_failures=12):
            with item as number:
                if number % 4 == 1:
                    raise KeyError(number)
                if number % 4 == 2:
                    raise OSError(number)
                if number % 4 == 3:
                    raise failwell.Stop("left out")

    @task(base=Batches, flush_every=3, flush_interval=600)
    def double(requests):
        diary.write("all", "batch", numbers=[request.args[0] for request in requests])
        for request in requests:
            app.backend.mark_as_done(request.id, 2 * request.args[0], request=request)

    @task(pydantic=True)
    def reorder(order: Order) -> Order:
        if not order.count:
            raise failwell.Stop(f"no {order.item} was ordered")
        return Order(item=order.item, count=order.count + 1)

    @task(bind=True)
    def tick(self):
        diary.write("all", "tick", id=self.request.id)
        raise failwell.Stop("nothing is due")

    return app
