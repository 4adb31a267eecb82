"""The lab's app. A step's value spells out the steps and values that led to it."""

import asyncio
import ctypes
import gc
import logging
import os
import signal
import sys
import time

from billiard.einfo import ExceptionInfo
from celery import Celery, Task, chain, group, shared_task
from celery.backends.redis import RedisBackend
from celery.exceptions import Ignore, Reject
from kombu.common import Broadcast
from kombu.entity import Exchange, Queue
from kombu.utils.imports import symbol_by_name

import failwell
from lab import loops
from lab.diary import Diary


class Boom(Exception):
    pass


class AccessRevoked(Exception):
    pass


class Halt(Exception):
    """failwell has a class of this name too."""


class QuotaError(Exception):
    def __init__(self, account, limit):
        super().__init__(f"{account} is over its quota of {limit}")
        self.account, self.limit, self.api_token = account, limit, "tok-in-an-attribute"


def give_up():
    raise failwell.Stop("access revoked")


def throw(error):
    raise error


def time_out_in_gevent():
    import gevent

    with gevent.Timeout(0.01):
        gevent.sleep(30)


def hang():
    while True:
        time.sleep(0.05)


def swallow_exit():
    try:
        hang()
    except SystemExit:
        return


def store_then_ignore(task, state, meta):
    task.update_state(state=state, meta=meta)
    raise Ignore


def pass_chain_on(task, arguments):
    heir = task.app.tasks["lab.step"].s(case=arguments["case"], name="heir")
    heir.apply_async(chain=task.request.chain)
    raise Ignore


def log_in_first(task, arguments):
    """Sends itself again, among the steps that ``around`` names."""
    case = arguments["case"]
    arguments["diary"].set(case, f"mended-{arguments['name']}")

    def step(name):
        if isinstance(name, list):
            return group([step(one) for one in name])
        if name == "self":
            return task.signature_from_request().set(immutable=True)
        return task.s(case=case, name=name, fault=arguments.get("then"))

    chain(*map(step, arguments["around"])).delay()
    if not arguments.get("returns"):
        raise Ignore


def retry_once_the_broker_is_away(task, arguments):
    """Adds a member to its chord first, or gives the retry a callback with a secret."""
    case, diary = arguments["case"], arguments["diary"]
    options = {}
    if arguments.get("secret"):
        options["link"] = task.app.signature("lab.unsaved", (arguments["secret"],))
    else:
        task.add_to_chord(task.s(name="extra", case=case).set(queue="slow"))
    diary.write(case, "ready", name="X")
    diary.wait_until_set(case, "away")
    diary.set(case, "mended")
    task.retry(countdown=0, **options)


def retry_and_linger(task, arguments):
    """The first attempt gets to its end only when the test lets it."""
    case, diary = arguments["case"], arguments["diary"]
    try:
        raise task.retry(exc=Boom("it broke"), countdown=0, max_retries=1, throw=arguments["throw"])
    finally:
        if not task.request.retries:
            diary.wait_until_set(case, "overtaken")


def fail_the_first_time(task, arguments):
    arguments["diary"].set(arguments["case"], "mended")
    raise Boom("it broke")


def swallow_retry(task):
    for _ in range(5):
        try:
            raise task.retry(countdown=0, max_retries=3)
        except Exception:
            continue


#: What a faulty step does, until its case is mended.
FAULTS = {
    "exception": lambda task, _: throw(Boom("it broke")),
    "first_time": fail_the_first_time,
    "halt": lambda task, _: throw(Halt("the line has stopped")),
    "quota": lambda task, _: throw(QuotaError("acme", 10)),
    "retries": lambda task, _: task.retry(exc=Boom("it broke"), countdown=0, max_retries=2),
    "retry_once": lambda task, _: task.request.retries or task.retry(countdown=0),
    "many_retries": lambda task, _: task.retry(exc=Boom("again"), countdown=0, max_retries=24),
    "slow_retry": lambda task, _: task.retry(exc=Boom("later"), countdown=3600),
    "hang": lambda task, _: hang(),
    "kill_child": lambda task, _: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda task, _: sys.exit("config file missing"),
    "reject": lambda task, _: throw(Reject("not today", requeue=False)),
    "ignore": lambda task, _: throw(Ignore()),
    "stop": lambda task, _: give_up(),
    "quiet_stop": lambda task, _: throw(failwell.Stop("nothing to do", level=logging.INFO)),
    "declared": lambda task, _: throw(AccessRevoked("by the user")),
    "cut": lambda task, _: setattr(task.request, "chain", None),
    "swallow_exit": lambda task, _: swallow_exit(),
    "swallow_retry": lambda task, _: swallow_retry(task),
    "stored_failure": lambda task, _: store_then_ignore(task, "FAILURE", {"reason": "x"}),
    "progress": lambda task, _: task.update_state(state="PROGRESS", meta={"done": 1}),
    "stored_success": lambda task, _: store_then_ignore(task, "SUCCESS", "by hand"),
    "raise": lambda task, arguments: throw(symbol_by_name(arguments["error"])()),
    "gevent_timeout": lambda task, _: time_out_in_gevent(),
    "cancelled_error": lambda task, _: throw(asyncio.CancelledError()),
    "retry_and_go_on": lambda task, _: task.request.retries or task.retry(countdown=0, throw=False),
    "add_member": lambda task, arguments: task.add_to_chord(
        task.s(name="extra", case=arguments["case"])
    ),
    "add_workflow": lambda task, arguments: task.add_to_chord(
        task.app.signature(arguments["workflow"])
    ),
    "retry_and_linger": retry_and_linger,
    "retry_when_away": retry_once_the_broker_is_away,
    "pass_chain_on": pass_chain_on,
    "log_in_first": log_in_first,
    "hold_gil": lambda task, arguments: ctypes.PyDLL(None).sleep(arguments["seconds"]),
}


class WatchedBackend(RedisBackend):
    def mark_as_failure(self, task_id, *args, **kwargs):
        self.client.incr(f"marked {task_id}")
        super().mark_as_failure(task_id, *args, **kwargs)


def build(folder, settings, install=True, name="lab"):
    app = Celery(name, set_as_current=False)
    if install:
        failwell.install(app)
    app.conf.update(settings)
    if settings.get("lab_broadcast"):
        app.conf.task_queues = [Broadcast("everyone")]
    if limit := settings.get("lab_delivery_limit"):
        quorum = {"x-queue-type": "quorum", "x-delivery-limit": limit}
        app.conf.task_queues = [
            Queue("celery"),
            Queue("limited", Exchange("limited"), "limited", queue_arguments=quorum),
        ]
    if settings.get("lab_topic"):
        news = Exchange("news", "topic")
        app.conf.task_queues = [
            Queue("celery", Exchange("celery"), "celery"),
            Queue("left", news, "news.#"),
            Queue("right", news, "#.both"),
        ]
    add_tasks(app, Diary(folder))
    return app


def add_tasks(app, diary):
    class Watched(Task):
        def on_failure(self, exc, task_id, args, kwargs, einfo):
            diary.write(kwargs.get("case"), "on_failure", name=type(exc).__name__)
            if kwargs.get("retry_on_failure"):
                diary.set(kwargs["case"], "mended")
                self.retry(exc=exc, countdown=0, throw=False)

        def after_return(self, status, retval, task_id, args, kwargs, einfo):
            diary.write(kwargs.get("case"), "after_return", name=kwargs.get("name"), status=status)

    def step(self, *inputs, case, name, fault=None, gate=None, **arguments):
        request = self.request
        route = request.delivery_info or {}
        diary.write(
            case,
            "start",
            name=name,
            id=request.id,
            pid=os.getpid(),
            inputs=inputs,
            retries=request.retries,
            queue=route.get("routing_key"),
            priority=route.get("priority"),
            headers=request.headers,
            stamps=request.stamps,
        )
        if gate:
            diary.wait_until_set(case, gate)
        if fault and not (diary.is_set(case, "mended") or diary.is_set(case, f"mended-{name}")):
            if fault == "unserialisable":
                return (number for number in ())
            FAULTS[fault](self, arguments | {"case": case, "name": name, "diary": diary})
        diary.write(case, "done", name=name)
        return value_of(name, inputs)

    def task(name, function, **options):
        # A spawned pool process has two apps, and both need the task.
        shared = bool(app.conf.get("lab_spawns"))
        return app.task(function, name=f"lab.{name}", shared=shared, **options)

    def variant(name, **options):
        task(name, step, bind=True, base=Watched, stop_on=(AccessRevoked,), **options)

    variant("step")
    variant("eager_to_retry", autoretry_for=(Exception,), default_retry_delay=0)
    variant("late", acks_late=True, reject_on_worker_lost=True)
    variant("retry_if_lost", retry_on_worker_lost=True, default_retry_delay=0)
    variant("unsaved", resumable=False)
    variant("silent", ignore_result=True)

    class ClassBased(Task):
        name, stop_on, run = "lab.class_based", AccessRevoked, step

        def before_start(self, task_id, args, kwargs):
            if kwargs.get("refuse"):
                give_up()

    app.register_task(ClassBased)
    if app.conf.get("lab_is_worker"):
        # Only there, since a shared task goes to every app in its process.
        shared_task(step, name="lab.shared", bind=True, stop_on=[AccessRevoked])

    def add(x, y):
        return x + y

    def div(x, y):
        return x / y

    def call(**kwargs):
        try:
            app.tasks["lab.step"](**kwargs)
        except Exception:
            return "swallowed"

    def wrapped(*, case):
        try:
            sys.exit(1)
        except SystemExit:
            return

    def narrow(*, case, name, missing):
        return name

    def replace(self, *inputs, case, name, by, still=None):
        diary.write(case, "replace", name=name)
        return self.replace(app.signature(by).clone(inputs))

    def errback(request, exc, traceback, *, case, name="errback", fault=None, gate=None):
        cause = exc.__cause__ and type(exc.__cause__).__name__
        seen = {"id": request.id, "type": type(exc).__name__, "cause": cause}
        diary.write(case, "errback", name=name, traceback=traceback, **seen)
        if gate and len(diary.read(case, "errback")) == 1:
            diary.wait_until_set(case, gate)
        if fault == "gevent_timeout":
            time_out_in_gevent()
        if fault:
            raise Boom("the errback broke")

    def bound_errback(self, request, exc, traceback, *, case):
        diary.write(case, "errback", name="bound", type=type(exc).__name__)

    def id_errback(task_id, *, case):
        diary.write(case, "errback", name="by id", id=task_id)

    def ended(summary, *, case, name="ended"):
        diary.write(case, "ended", name=name, summary=summary)

    def login(user, password, options=None):
        text = f"{user} could not log in with {password} and {options}"
        if options:
            options.clear()
        raise Boom(text)

    def spawn(*, case):
        return app.tasks["lab.step"].delay(case=case, name="child").id

    def tracebacks():
        return sum(type(one) is ExceptionInfo for one in gc.get_objects())

    task("narrow", narrow, typing=True)
    task("replace", replace, bind=True)
    task("bound_errback", bound_errback, bind=True)
    for function in (add, div, call, wrapped, errback, id_errback, ended, login, spawn, tracebacks):
        task(function.__name__, function)
    loops.add_tasks(task, diary)


def value_of(name, inputs):
    return f"{name}({', '.join(map(str, inputs))})".replace("'", "").replace('"', "")
