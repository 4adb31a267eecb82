"""The lab's tasks that loop."""

import os
import time
from contextlib import suppress

import failwell


class ItemError(Exception):
    pass


def add_tasks(task, diary):
    def visit(self, case, key, behave):
        """``behave`` says what goes wrong with which key, until the case is mended."""
        diary.write(case, "item", name=key, pid=os.getpid())
        what = None if diary.is_set(case, "mended") else behave.get(str(key), behave.get("*"))
        if what == "fail":
            raise ItemError(f"item {key} is bad")
        if what == "stop":
            raise failwell.Stop(f"user {key} revoked access")
        if what == "retry" and not self.request.retries:
            raise self.retry(countdown=0)
        while what == "hang":
            time.sleep(0.02)

    def loop(self, *inputs, case, keys, behave, **options):
        items = failwell.each(iter(keys), **options)
        for item in items:
            with item as key:
                visit(self, case, key, behave)
        diary.write(case, "after loop", name="loop")
        return [items.succeeded, items.stopped, items.failed_keys, items.passed_over]

    def nested(self, *, case, keys, behave):
        for outer in failwell.each(keys, checkpoint=True, max_failures=9):
            with outer as first:
                for inner in failwell.each(keys, checkpoint=True, max_failures=9):
                    with inner as second:
                        visit(self, case, first + second, behave)

    def twice(self, *, case, keys, behave):
        for item in failwell.each(keys, checkpoint=True):
            with item as key:
                visit(self, case, "1" + key, behave)
        for item in failwell.each(keys, checkpoint=True):
            with item as key:
                visit(self, case, "2" + key, behave)

    def in_plain_loop(self, *, case, keys, behave):
        for first in keys[1:] if diary.is_set(case, "mended") else keys:
            for item in failwell.each(keys, checkpoint=True):
                with item as second:
                    visit(self, case, first + second, behave)

    def frozen(self, *, case, at, swallow):
        def reach(moment):
            if moment == at and not diary.is_set(case, "mended"):
                diary.write(case, "still")
                diary.wait_until_set(case, "wake")

        reach("start")
        for keys in ("ab", "cd"):
            with suppress(Exception if swallow else ()):
                for item in failwell.each(keys, checkpoint=True):
                    with item as key:
                        visit(self, case, key, {})
                        reach(key)

    for function in (loop, nested, twice, in_plain_loop, frozen):
        task(function.__name__, function, bind=True)
