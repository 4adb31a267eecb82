"""The commands about the installation: ``doctor`` and ``web``."""

import sys

import click
from rich.text import Text

from failwell.cli import shell
from failwell.cli.output import STYLES, Output
from failwell.cli.shell import Problem, parsed, with_context
from failwell.context import AppContext
from failwell.core.redaction.redact import one_line
from failwell.operate.doctor import examine
from failwell.settings import duration


@click.command()
@click.option(
    "--timeout",
    default="1s",
    metavar="TIME",
    callback=parsed(duration, "a time. Use one such as 3s"),
    help="How long workers have to answer a ping (1s).",
)
@click.option("--strict", is_flag=True, help="Exit with 1 after a warning too.")
@shell.json_option
@with_context
def doctor(context: AppContext, timeout: float, strict: bool, as_json: bool) -> None:
    """Check the journal, the workers and the settings."""
    out, findings = Output(), examine(context, timeout)
    if as_json:
        out.json([finding._asdict() for finding in findings])
    else:
        for level, subject, message, fix in findings:
            lead = (f"{level:9}", STYLES[level]), (f"{subject:10}", "bold")
            out.line(Text.assemble(*lead, one_line(message)))
            if fix:
                out.line(f"{'':19}Fix: {fix}")
    if any(one.level == "problem" or (strict and one.level != "ok") for one in findings):
        sys.exit(shell.REFUSED)


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=5566,
    metavar="N",
    help="By default 5566. With 0, a free one.",
)
@click.option("--host", default="127.0.0.1", help="The address to listen on (127.0.0.1).")
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="Another name under which it is reached, such as a proxy's. Repeatable.",
)
@click.option(
    "--token",
    envvar="FAILWELL_WEB_TOKEN",
    show_envvar=True,
    help="Keep this token across restarts, in place of a random one.",
)
@with_context
def web(
    context: AppContext, port: int, host: str, allowed_hosts: list[str], token: str | None
) -> None:
    """Serve the dashboard and /metrics."""
    try:
        from failwell.web import serve
    except ImportError as error:
        raise Problem(error, shell.USAGE) from None
    serve(context.app, host=host.strip(), port=port, token=token, allowed_hosts=allowed_hosts)
