"""The dashboard: ``serve`` it on its own, or mount ``wsgi_app`` in a site."""

try:
    from failwell.web.server import serve, wsgi_app
except ModuleNotFoundError as _missing:
    if _missing.name not in ("flask", "jinja2", "prometheus_client", "waitress", "werkzeug"):
        raise
    raise ImportError(
        f"The dashboard needs {_missing.name}. Install it with: pip install 'failwell[web]'"
    ) from _missing

__all__ = ["serve", "wsgi_app"]
