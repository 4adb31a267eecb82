"""Who may use the dashboard, and what a browser may do with its pages."""

import hmac
from collections.abc import Iterable
from ipaddress import ip_address
from urllib.parse import urlsplit

from flask import Response, after_this_request, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import BadRequest, Forbidden, Unauthorized

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    # With no-referrer, browsers would also blank the Origin of our own forms.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def _hostname(text: str) -> str:
    try:
        return urlsplit(text if "//" in text else f"//{text}").hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


class Gate:
    """The guard of the stand-alone server: a known host name, and the token."""

    def __init__(self, token: str, port: int, address: str, hosts: Iterable[str]) -> None:
        self._token = token
        # Browsers share cookies between ports, and two dashboards must not sign each other out.
        self._cookie = f"failwell-{port}"
        bound = ip_address(address)
        self.local, self.everywhere = bound.is_loopback, bound.is_unspecified
        named = {_hostname(host.strip()) for host in hosts} - {""}
        self._hosts = {"localhost", "127.0.0.1", "::1", address} | named

    def check(self) -> None:
        host = _hostname(request.headers.get("Host", ""))
        # DNS rebinding needs a name, so a server on every interface can take any address.
        if host not in self._hosts and not (self.everywhere and _is_address(host)):
            raise BadRequest(
                f"The dashboard does not answer to the host name {host!r}. "
                "If that name is yours, start it with --allow-host NAME."
            )
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        if self._fits(request.args.get("token")):
            after_this_request(self._remember)
        elif not (
            self._fits(request.cookies.get(self._cookie))
            or (scheme.lower() == "bearer" and self._fits(bearer))
        ):
            raise Unauthorized(
                "Open the link that “failwell web” printed at its start. Its token signs you in.",
                www_authenticate=WWWAuthenticate("Bearer"),
            )

    def _fits(self, given: str | None) -> bool:
        typed = (given or "").strip().encode(errors="replace")
        return hmac.compare_digest(typed, self._token.encode())

    def _remember(self, response: Response) -> Response:
        response.set_cookie(self._cookie, self._token, httponly=True, samesite="Lax")
        return response


def refuse_cross_site() -> None:
    """A browser says where a form came from. A client that says nothing is not a browser."""
    if request.method in SAFE_METHODS:
        return
    headers = request.headers
    if fetched_from := headers.get("Sec-Fetch-Site"):
        own = fetched_from in ("same-origin", "none")
    elif source := headers.get("Origin") or headers.get("Referer"):
        own = source.partition("://")[2].partition("/")[0].lower() == request.host.lower() != ""
    else:
        own = True
    if not own:
        raise Forbidden("Another site sent this request. Use the dashboard's own buttons.")


def add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    static = request.endpoint == "static"
    response.headers["Cache-Control"] = "private, no-cache" if static else "no-store"
    return response
