"""The command line, as ``failwell`` and as ``celery failwell``.

Every ``celery`` command imports this file, so it imports only click. Commands load when used.
"""

import os
import sys
from importlib import import_module

import click

#: Each command's module, in the order that the help lists them.
_HOMES = {
    **dict.fromkeys(("causes", "runs", "show"), "looking"),
    **dict.fromkeys(("resume", "roll-back", "cancel", "dismiss"), "acting"),
    "forget": "forgetting",
    **dict.fromkeys(("doctor", "web"), "operating"),
}


@click.command("demo")
@click.option("--broker", metavar="URL", help="Use this broker. Without it no server is needed.")
@click.option("--backend", metavar="URL", help="Use this result backend.")
@click.option("--web", is_flag=True, help="Leave the dashboard open on the demo's runs.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The dashboard's port. By default, a free one.",
)
def _demo(broker: str | None, backend: str | None, web: bool, port: int) -> None:
    """Watch workflows fail and resume on a real worker."""
    demo = import_module("failwell.demo")
    sys.exit(demo.main(broker=broker, backend=backend, web=web, port=port))


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_HOMES, "demo"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.strip().lower().replace("_", "-").replace("rollback", "roll-back")
        if name == "demo":
            return _demo
        if name not in _HOMES:
            return None
        command: click.Command = getattr(
            import_module(f"{__name__}.{_HOMES[name]}"), name.replace("-", "_")
        )
        return command


_HELP = "See why runs went wrong, and resume, cancel or dismiss them."
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


@click.group(cls=_Commands, help=_HELP, context_settings=_SETTINGS)
def failwell(**preload_options: object) -> None:
    """Celery has loaded the app already."""


@click.group("failwell", cls=_Commands, help=_HELP, context_settings=_SETTINGS)
@click.option("-A", "--app", envvar="CELERY_APP", metavar="APP", help="Your app, as for celery -A.")
@click.option(
    "--workdir",
    type=click.Path(exists=True, file_okay=False),
    help="Change to this folder before loading the app.",
)
@click.version_option(package_name="failwell", message="failwell %(version)s")
def main(app: str | None, workdir: str | None) -> None:
    if workdir:
        os.chdir(workdir)
