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
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.test import AsyncClient, Client
from django.urls import include, path

urlpatterns = [
    path("admin/", admin.site.urls),
    path("failwell/", include("failwell.web.django")),
]

call_command("migrate", verbosity=0)
made = Permission.objects.filter(content_type__app_label="failwell").count()
run = f"/failwell/runs/{sys.argv[1]}"
client = Client(enforce_csrf_checks=True)
assert client.get("/failwell/").url == "/admin/login/?next=%2Ffailwell%2F"

client.force_login(User.objects.create(username="customer"))
assert client.get("/failwell/").status_code == client.get("/failwell/metrics").status_code == 403
assert client.post(f"{run}/dismiss").status_code == 403

ann = User.objects.create(username="ann", is_staff=True)
client.force_login(ann)
assert client.post(f"{run}/resume").status_code == 403
assert made == 2
for address in ("/failwell/", "/failwell/metrics", run):
    refused = client.get(address)
    assert (refused.status_code, "failwell.view_run" in refused.text) == (403, True)

# Without a migrate, a visit makes them.
Permission.objects.all().delete()
client.get(run)
ann.user_permissions.set(Permission.objects.filter(codename="change_run"))
assert "failwell.view_run" in client.post(f"{run}/dismiss").text

ann.user_permissions.set([Permission.objects.get(codename="view_run")])
cause = f"/failwell/causes/{sys.argv[2]}"
pages = ("/failwell/", run, cause)
for page in map(client.get, pages):
    assert (page.status_code, "/resume" in page.text) == (200, False)
assert client.get(f"{run}/resume").status_code == 403
for address in (f"{run}/resume", f"{run}/cancel", f"{cause}/dismiss", "/failwell/actions/1/stop"):
    refused = client.post(address)
    assert (refused.status_code, "failwell.change_run" in refused.text) == (403, True)

boss = Client()
boss.force_login(User.objects.create_superuser("boss"))
ann.user_permissions.add(Permission.objects.get(codename="change_run"))
assert all("/resume" in one.get(page).text for one in (client, boss) for page in pages)
assert f'href="{run}"' in client.get("/failwell/").text
assert run not in client.get("/failwell/runs?state=stopped").text
assert "--accent" in client.get("/failwell/static/base.css").text
assert client.get("/failwell/", headers={"Host": "other.example"}).status_code == 400
assert client.post(f"{run}/resume", {"rate": "fast"}).status_code == 422
assert client.post(f"{run}/dismiss", headers={"Origin": "http://other.example"}).status_code == 403

under_asgi = AsyncClient(enforce_csrf_checks=True)
under_asgi.cookies = client.cookies
done = async_to_sync(under_asgi.post)(f"{run}/dismiss", headers={"Origin": "http://testserver"})
assert (done.status_code, done["Location"]) == (303, run)


def scrape(token, address="/failwell/metrics"):
    return Client().get(address, headers={"Authorization": f"Bearer {token}"})


token = "a-token-for-prometheus"
assert scrape("").status_code == scrape(token).status_code == 401
settings.FAILWELL_METRICS_TOKEN = token
assert (scrape(token + "é").status_code, scrape(token, run).status_code) == (401, 302)
settings.MIDDLEWARE += ["django.contrib.auth.middleware.LoginRequiredMiddleware"]
assert "failwell_workers" in scrape(token).text
assert "failwell_workers" in client.get("/failwell/metrics").text
