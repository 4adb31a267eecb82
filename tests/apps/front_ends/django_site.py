"""Serves the dashboard from a Django site, on the port given, to whoever has visited /in."""

import sys
from types import SimpleNamespace

import django
import waitress
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import include, path

from lab.app import app


def sign_in(get_response):
    def middleware(request):
        staff = "staff" in request.COOKIES
        can = dict.fromkeys(("is_authenticated", "is_active", "is_staff"), staff)
        request.user = SimpleNamespace(**can, has_perm=lambda _: staff, get_username=lambda: "ann")
        return get_response(request)

    return middleware


def enter(request):
    return HttpResponse(status=302, headers={"Location": "/ops/", "Set-Cookie": "staff=1"})


settings.configure(
    SECRET_KEY="only for this test",
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    MIDDLEWARE=[f"{__name__}.sign_in"],
)
django.setup()
app.set_default()
urlpatterns = [path("in", enter), path("ops/", include("failwell.web.django"))]

server = waitress.create_server(get_wsgi_application(), host="127.0.0.1", port=sys.argv[1])
print(f"At http://127.0.0.1:{server.effective_port}/in until Ctrl-C", flush=True)
server.run()
