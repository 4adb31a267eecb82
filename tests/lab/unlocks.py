"""Celery gives the task that polls a chord the headers of the chord's body.

On RabbitMQ the matrix makes a step expire by a header, which must not expire that task too.
"""

from celery.signals import before_task_publish


@before_task_publish.connect(sender="celery.chord_unlock")
def spare(headers, **_):
    headers["expires"] = None
