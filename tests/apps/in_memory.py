"""An app with no servers, for the worker of ``failwell.testing``."""

from types import SimpleNamespace

from celery import Celery

import failwell


def build(install=True, **settings):
    app = Celery("shop", set_as_current=False)
    app.conf.update({"broker_url": "memory://"} | settings)
    if install:
        failwell.install(app)
    seen = []

    def task(function=None, **options):
        if function is None:
            return lambda function: task(function, **options)
        if function.__name__ == "<lambda>":
            function.__name__ = f"task_{len(app.tasks)}"
        return app.task(function, name=function.__name__, shared=False, **options)

    @task
    def echo(value):
        seen.append(value)
        return value

    @task
    def add(*numbers):
        return sum(numbers)

    @task
    def crash():
        raise ValueError("it broke")

    @task
    def errback(request, error, traceback):
        seen.append(error)

    return SimpleNamespace(**locals())
