"""A lab whose tasks take payments. Workers import this module as their app."""

import json
import os

import failwell
from lab import Lab
from lab.diary import Diary
from lab.tasks import Boom, build
from support import Worker


def add_tasks(app, diary):
    def convert(token, currency="EUR", *, case):
        diary.write(case, "convert", name=currency)
        if currency != "EUR":
            raise Boom(f"no such currency: {currency}")
        return token

    def book(secrets, currency, *, case):
        diary.write(case, "book", name=currency)
        if currency != "EUR":
            raise Boom(f"no such currency: {currency}")
        return secrets

    def book_each(tokens, *, case):
        for item in failwell.each(tokens, checkpoint=True):
            with item as token:
                diary.write(case, "item", name=token)
                if token == tokens[-1] and not diary.is_set(case, "mended"):
                    raise Boom(f"declined {token}")

    def tell(summary, password, *, case):
        diary.write(case, "tell", name=password)

    for function in (convert, book, book_each, tell):
        app.task(function, name=f"lab.{function.__name__}", shared=False)


class Till(Lab):
    def new_app(self, *args, **settings):
        app = super().new_app(*args, **settings)
        add_tasks(app, self.diary)
        return app

    def worker(self, settings=None, **options):
        return self.enter_context(Worker("apps.till", env=self.environment(settings), **options))


if "LAB" in os.environ:
    lab = json.loads(os.environ["LAB"])
    app = build(**lab)
    add_tasks(app, Diary(lab["folder"]))
