"""The dashboard in Django: ``path("failwell/", include("failwell.web.django"))``."""

import hmac
from functools import cache
from io import BytesIO

from celery import Celery, current_app
from django.apps import AppConfig, apps
from django.apps.registry import Apps
from django.conf import settings
from django.contrib.auth import REDIRECT_FIELD_NAME
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.db import router
from django.db.models.signals import post_migrate
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import NoReverseMatch, path, reverse
from django.utils.http import urlencode
from django.views.decorators.csrf import csrf_exempt
from flask import Flask, Request
from werkzeug.exceptions import Forbidden
from werkzeug.test import run_wsgi_app

from failwell.adapters import compat
from failwell.web import guard
from failwell.web.rendering import READ_ONLY
from failwell.web.server import wsgi_app

app_name = "failwell"

_LOOK, _ACT = "view_run", "change_run"
_PERMISSIONS = {
    _LOOK: "Can view the failwell dashboard",
    _ACT: "Can resume, cancel and dismiss failwell runs",
}
#: In the WSGI environment: the permissions that the user does not have.
_LACKS = "failwell.lacks"


def _create_permissions(registry: Apps = apps, using: str | None = None) -> None:
    """They belong to no model, so that a project needs no app and no migration for them."""
    try:
        permission = registry.get_model("auth", "Permission")
        content_type = registry.get_model("contenttypes", "ContentType")
    except LookupError:
        return
    using = using or router.db_for_write(permission)
    if not router.allow_migrate_model(using, permission):
        return
    kind, _ = content_type.objects.using(using).get_or_create(app_label=app_name, model="run")
    for codename, name in _PERMISSIONS.items():
        permission.objects.using(using).get_or_create(
            content_type=kind, codename=codename, defaults={"name": name}
        )


def _after_migrate(sender: AppConfig, using: str, apps: Apps = apps, **_: object) -> None:
    if sender.label == "auth":
        _create_permissions(apps, using)


post_migrate.connect(_after_migrate)


def _authorize(request: Request) -> bool:
    needed = [_LOOK] if request.method in guard.SAFE_METHODS else [_LOOK, _ACT]
    if missing := [name for name in needed if name in request.environ[_LACKS]]:
        names = " and ".join(f"{app_name}.{name} (“{_PERMISSIONS[name]}”)" for name in missing)
        raise Forbidden(f"You need the permission {names}. A superuser can grant it in the admin.")
    return True


@cache
def _dashboard(app: Celery) -> Flask:
    return wsgi_app(app, authorize=_authorize)


def _turn_away(request: HttpRequest) -> HttpResponse:
    if request.user.is_authenticated or request.method != "GET":
        raise PermissionDenied("The failwell dashboard is for staff.")
    try:
        login = reverse("admin:login")
    except NoReverseMatch:
        raise PermissionDenied("The failwell dashboard is for staff. Sign in first.") from None
    query = urlencode({REDIRECT_FIELD_NAME: request.get_full_path()})
    return HttpResponseRedirect(f"{login}?{query}")


def _environ(request: HttpRequest, rest: str) -> dict[str, object]:
    """Built afresh, because under ASGI there is none."""

    def native(text: str) -> str:
        return text.encode().decode("latin-1")

    # A middleware may have read the body already, but the form is still to be had.
    form = request.POST.urlencode().encode()
    return {name: value for name, value in request.META.items() if name.startswith("HTTP_")} | {
        "REQUEST_METHOD": request.method,
        "SCRIPT_NAME": native(request.path.removesuffix(rest).rstrip("/")),
        "PATH_INFO": native(f"/{rest}"),
        "QUERY_STRING": request.GET.urlencode(),
        "HTTP_HOST": request.get_host(),
        "SERVER_NAME": request.get_host(),
        "SERVER_PORT": request.get_port(),
        "CONTENT_TYPE": "application/x-www-form-urlencoded",
        "CONTENT_LENGTH": str(len(form)),
        "wsgi.input": BytesIO(form),
        "wsgi.url_scheme": request.scheme,
    }


# The dashboard refuses cross-site requests by itself.
@csrf_exempt
def dashboard(request: HttpRequest, rest: str = "") -> HttpResponse:
    if not hasattr(request, "user"):
        raise ImproperlyConfigured(
            "The failwell dashboard is for staff, so it needs Django's AuthenticationMiddleware."
        )
    if not (request.user.is_active and request.user.is_staff):
        return _turn_away(request)
    lacks = [name for name in _PERMISSIONS if not request.user.has_perm(f"{app_name}.{name}")]
    if not rest or _LOOK in lacks:
        _create_permissions()  # For a project that has not run migrate since.
    return _answer(request, rest, lacks, request.user.get_username())


@csrf_exempt
def metrics(request: HttpRequest) -> HttpResponse:
    """For Prometheus, which cannot sign in. Its token opens nothing else."""
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return dashboard(request, "metrics")
    token = str(getattr(settings, "FAILWELL_METRICS_TOKEN", None) or "").strip()
    if len(token) < 16:
        problem = "Set FAILWELL_METRICS_TOKEN, of 16 characters or more, in Django's settings."
    elif not hmac.compare_digest(given.strip().encode(errors="replace"), token.encode()):
        problem = "The token is not that of FAILWELL_METRICS_TOKEN."
    else:
        return _answer(request, "metrics", [_ACT], "")
    headers = {"WWW-Authenticate": "Bearer"}
    return HttpResponse(f"{problem}\n", "text/plain", status=401, headers=headers)


# Or LoginRequiredMiddleware would send Prometheus to the login page.
metrics.login_required = False


def _answer(request: HttpRequest, rest: str, lacks: list[str], user: str) -> HttpResponse:
    own = {"REMOTE_USER": user, _LACKS: lacks, READ_ONLY: _ACT in lacks}
    environ = _environ(request, rest) | own
    web = _dashboard(compat.unproxied(current_app))
    body, status, headers = run_wsgi_app(web, environ, buffered=True)
    return HttpResponse(b"".join(body), status=int(status[:3]), headers=dict(headers))


urlpatterns = [
    path("", dashboard, name="dashboard"),
    path("metrics", metrics),
    path("<path:rest>", dashboard),
]
