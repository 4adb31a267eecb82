"""Visits the dashboard in a Django site, which needs its own process, and dismisses a run."""

import sys

import django
from asgiref.sync import async_to_sync
from django.conf import settings

from lab.app import app

settings.configure(
    SECRET_KEY="only for this test",
    ALLOWED_HOSTS=["testserver"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=[f"django.contrib.{x}" for x in ("admin", "auth", "contenttypes", "sessions")],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
)
django.setup()
app.set_default()

from django.contrib import admin
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import AsyncClient, Client
from django.urls import include, path

urlpatterns = [path("admin/", admin.site.urls), path("failwell/", include("failwell.web.django"))]

call_command("migrate", verbosity=0)
run = f"/failwell/runs/{sys.argv[1]}"
client = Client(enforce_csrf_checks=True)
assert client.get("/failwell/").url == "/admin/login/?next=%2Ffailwell%2F"

client.force_login(User.objects.create(username="customer"))
assert client.get("/failwell/").status_code == client.get("/failwell/metrics").status_code == 403
assert client.post(f"{run}/dismiss").status_code == 403

client.force_login(User.objects.create(username="ann", is_staff=True))
assert f'href="{run}"' in client.get("/failwell/").text
assert run not in client.get("/failwell/runs?state=stopped").text
assert "--accent" in client.get("/failwell/static/base.css").text
assert client.get("/failwell/", headers={"Host": "other.example"}).status_code == 400
assert client.post(f"{run}/resume", {"rate": "fast"}).status_code == 422
assert client.post(f"{run}/dismiss", headers={"Origin": "http://other.example"}).status_code == 403

under_asgi = AsyncClient(enforce_csrf_checks=True)
under_asgi.cookies = client.cookies
done = async_to_sync(under_asgi.post)(f"{run}/dismiss", headers={"Origin": "http://testserver"})
assert (done.status_code, done["Location"]) == (303, f"{run}?did=dismiss")
