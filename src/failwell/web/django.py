"""The dashboard in Django, for staff: ``path("failwell/", include("failwell.web.django"))``."""

from functools import cache
from io import BytesIO
from typing import Any

from celery import Celery, current_app
from django.contrib.auth import REDIRECT_FIELD_NAME
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.http import HttpResponse, HttpResponseRedirect
from django.urls import NoReverseMatch, path, reverse
from django.utils.http import urlencode
from django.views.decorators.csrf import csrf_exempt
from flask import Flask
from werkzeug.test import run_wsgi_app

from failwell import compat
from failwell.web.server import wsgi_app

app_name = "failwell"


@cache
def _dashboard(app: Celery) -> Flask:
    # Only the view below calls it, and that has checked the user.
    return wsgi_app(app, authorize=lambda request: True)


def _turn_away(request: Any) -> Any:
    if request.user.is_authenticated or request.method != "GET":
        raise PermissionDenied("The failwell dashboard is for staff.")
    try:
        login = reverse("admin:login")
    except NoReverseMatch:
        raise PermissionDenied("The failwell dashboard is for staff. Sign in first.") from None
    query = urlencode({REDIRECT_FIELD_NAME: request.get_full_path()})
    return HttpResponseRedirect(f"{login}?{query}")


def _environ(request: Any, rest: str) -> dict[str, Any]:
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
def dashboard(request: Any, rest: str = "") -> Any:
    if not hasattr(request, "user"):
        raise ImproperlyConfigured(
            "The failwell dashboard is for staff, so it needs Django's AuthenticationMiddleware."
        )
    if not (request.user.is_active and request.user.is_staff):
        return _turn_away(request)
    web = _dashboard(compat.unproxied(current_app))
    body, status, headers = run_wsgi_app(web, _environ(request, rest), buffered=True)
    return HttpResponse(b"".join(body), status=int(status[:3]), headers=dict(headers))


urlpatterns = [path("", dashboard, name="dashboard"), path("<path:rest>", dashboard)]
