"""A lab whose results are in Django's database."""

import os

import django
from django.core.management import call_command

from lab import Lab
from lab.shapes import SHAPES, Chain, Chord, Group

# django-celery-results counts a chord's members in its own way, which this shape puts to the test.
SHAPES["header_ends_in_group"] = Chord((Chain("a", Group("X", "s")), "t"), "c")


def django_lab(**settings):
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)
    return Lab(
        os.environ["DJANGO_LAB_BROKER"],
        "django-db",
        imports=["apps.django_results.tasks"],
        **settings,
    )
