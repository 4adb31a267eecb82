"""Looks for whatever weakens failwell's promises in one deployment."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Literal, NamedTuple

from celery.exceptions import ImproperlyConfigured

from failwell import settings
from failwell.adapters.brokers import broker_on
from failwell.adapters.journal import HOW_TO_TURN_ON
from failwell.adapters.results import results_in
from failwell.context import AppContext
from failwell.core.report import phrases
from failwell.errors import JournalTooNew, JournalUnavailable
from failwell.operate import browse, queues
from failwell.store.guard import PATIENT
from failwell.store.interface import STATE, Store, Usage
from failwell.store.locate import Location, missing_rights

#: The share of a limit from which the journal counts as nearly full.
_NEARLY = 0.8
#: In milliseconds: for how long the loss of a failed run is a problem.
_RECENT = 86_400_000


class Finding(NamedTuple):
    #: A problem breaks a promise now; a warning may, or limits one.
    level: Literal["ok", "warning", "problem"]
    subject: str
    message: str
    fix: str = ""


def examine(context: AppContext, patience: float = 1.0) -> list[Finding]:
    """``patience`` is how many seconds the workers have to answer a ping."""
    try:
        journal = context.journal
    except ImproperlyConfigured as error:
        return [Finding("problem", "settings", str(error), "Correct it: no worker starts with it.")]
    found: list[Finding] = []
    live = None
    if journal is None:
        off = "There is no journal, so reports, resume, cancel and lost-step detection are off."
        found.append(Finding("problem", "journal", off, HOW_TO_TURN_ON))
    else:
        where = journal.location.label
        try:
            found += _journal(context, where)
            for loss, fix in missing_rights(journal.location, context.namespace, PATIENT):
                found.append(Finding("warning", "journal", loss, fix))
            found += _unattended(context, journal.location)
            found += _stalls(context)
            live = browse.workers(context)
        except JournalTooNew as error:
            found.append(Finding("problem", "journal", str(error), "Upgrade failwell here."))
        except JournalUnavailable as error:
            message = f"The journal at {where} is unreachable ({error})."
            fix = "Start its server, or correct its URL."
            found.append(Finding("problem", "journal", message, fix))
    found += _workers(context, live, patience)
    if any(one[:2] == ("ok", "broker") for one in found):
        found += _queues(context, patience)
    weak = [*_app(context), *_unknown_settings(context), *_own_settings(context)]
    return found + (weak or [Finding("ok", "settings", "No setting weakens a guarantee.")])


def _journal(context: AppContext, where: str) -> Iterator[Finding]:
    usage, totals = context.store.usage(), browse.totals(context)
    runs = phrases.count(sum(totals.values()), "run")
    holds = f"{where} holds {runs} of {context.namespace!r} in about {phrases.size(usage.bytes)}."
    yield Finding("ok", "journal", holds)
    bad = sum(n for state, n in totals.items() if state not in ("running", "succeeded"))
    if bad and bad >= _NEARLY * (cap := context.settings.keep_unsuccessful):
        yield Finding(
            "warning",
            "journal",
            f"It holds {bad:,} unsuccessful runs, and beyond {cap:,} the oldest are dropped.",
            "Resume them, or raise failwell_keep_unsuccessful.",
        )
    losses = context.store.losses()
    if losses.runs and context.store.now() - losses.last < _RECENT:
        lost = phrases.count(losses.runs, "failed run")
        bounds = "failwell_max_bytes or " * (usage.maxmemory is not None)
        yield Finding(
            "problem",
            "journal",
            f"It was full within the last day, and has dropped {lost} in all, now past resuming.",
            f"Resume or dismiss runs, or raise {bounds}failwell_keep_unsuccessful.",
        )
    if usage.maxmemory is not None:
        yield from _redis(context, usage, usage.maxmemory)


def _unattended(context: AppContext, location: Location) -> Iterator[Finding]:
    """Namespaces to which groups are published, but in which no step has ever ended."""
    for name in context.store.namespaces():
        own = name == context.namespace
        store: Store = context.store if own else location.open(name, PATIENT)
        try:
            if store.workers() or store.counters():
                continue
            [[runs]] = store.count([STATE + "running"])
        except JournalUnavailable:  # It is too new, or not this user's to read.
            continue
        finally:
            if not own:
                store.disconnect()
        yield Finding(
            "warning",
            "journal",
            f"The namespace {name!r} has {phrases.count(runs, 'run')} that no worker has seen. If "
            "their publisher gives the app another name than its workers do, they never end.",
            "Give the app one name everywhere, or set failwell_namespace.",
        )


def _redis(context: AppContext, usage: Usage, maxmemory: int) -> Iterator[Finding]:
    if usage.bytes >= _NEARLY * (budget := context.settings.byte_budget(maxmemory)):
        yield Finding(
            "warning",
            "journal",
            f"It is near its budget of {phrases.size(budget)}. To stay under it whole runs are "
            f"dropped, failed ones last. Running runs take about {phrases.size(usage.running)}.",
            "Raise failwell_max_bytes, or set failwell_backend to a PostgreSQL URL.",
        )
    fix = "Set maxmemory-policy to noeviction, or set failwell_backend to another server."
    evicts = f"This Redis evicts keys when it is full (maxmemory-policy {usage.policy})"
    if usage.policy.startswith("allkeys"):
        level: Literal["problem", "warning"] = "problem" if maxmemory else "warning"
        later = "" if maxmemory else " once it has a maxmemory"
        yield Finding(level, "journal", f"{evicts}, so runs can vanish{later}.", fix)
    elif usage.policy.startswith("volatile") and maxmemory:
        risk = "The journal is safe, but any results and chord counters kept there can vanish."
        yield Finding("warning", "journal", f"{evicts}. {risk}", "Set it to noeviction.")


def _workers(
    context: AppContext, live: list[dict[str, str]] | None, patience: float
) -> Iterator[Finding]:
    names = [worker["name"] or "(unnamed)" for worker in live or ()]
    if live:
        yield Finding("ok", "workers", f"{len(live):,} alive with failwell: {_some(names)}.")
        here = version("failwell")
        if others := sorted({worker["version"] for worker in live} - {here, ""}):
            message = f"Some run failwell {_some(others)}, and this is {here}."
            yield Finding("warning", "workers", message, "Install one version everywhere.")
        yield from _keys(context, live)
    elif live is not None:
        yield Finding(
            "warning",
            "workers",
            "No worker with failwell is alive, so nothing runs and no lost step is noticed.",
            "Start a worker of this app.",
        )
    yield from _others(context, None if live is None else names, patience)


def _keys(context: AppContext, live: list[dict[str, str]]) -> Iterator[Finding]:
    held = [(worker["name"], worker["keys"].split()) for worker in live]
    held.append(("this process", context.payloads.fingerprints))
    in_use = {keys[0] for _, keys in held if keys}
    if lacking := [name for name, keys in held if not in_use <= set(keys)]:
        yield Finding(
            "problem",
            "workers",
            f"Without a key that others encrypt with: {_some(lacking)}. They cannot resume, "
            "rescue or call on_end for those runs, and with no key at all they save in the clear.",
            "Give every process this failwell and the same failwell_encryption_keys.",
        )


def _others(context: AppContext, known: list[str] | None, patience: float) -> Iterator[Finding]:
    """Workers that answer Celery's ping, but have no heartbeat in the journal."""
    with context.app.connection_for_write(connect_timeout=3) as broker:
        try:
            broker.ensure_connection(max_retries=0)
            reachable = broker_on(broker).has_fanout
            reachable = reachable and context.app.conf.worker_enable_remote_control
            replies = (
                context.app.control.ping(timeout=patience, connection=broker) if reachable else []
            )
        except Exception as error:  # Each transport has its own.
            message = f"The broker at {broker.as_uri()} is unreachable ({error})."
            yield Finding("problem", "broker", message, "Start it, or correct broker_url.")
            return
        yield Finding("ok", "broker", f"{broker.as_uri()} answers.")
    if not reachable:
        yield Finding(
            "warning",
            "workers",
            "Remote control is off or unsupported, so a worker without failwell would go unseen.",
            "Check that the list of live workers is complete.",
        )
    elif known is not None:
        if strangers := sorted({str(name) for reply in replies for name in reply} - {*known}):
            yield Finding(
                "problem",
                "workers",
                f"Without failwell, or with another journal or namespace: {_some(strangers)}. "
                "A workflow whose step fails there may never end.",
                "Call failwell.install(app) in their app and restart them, unless they serve "
                "only another app's queues.",
            )


def _stalls(context: AppContext) -> Iterator[Finding]:
    for cause in browse.causes(context):
        if cause.kind == "stalled":
            message = (
                f"{phrases.count(cause.runs, 'run')} stalled at {cause.task}: {cause.message}."
            )
            yield Finding("problem", "runs", message, f"Look at the cause {cause.id}.")


def _queues(context: AppContext, patience: float) -> Iterator[Finding]:
    try:
        unconsumed = queues.unconsumed(context, patience)
    except Exception as error:  # Each transport has its own.
        message = f"They could not be read ({error})."
        yield Finding("warning", "queues", message, "Let this user read the broker's queues.")
        return
    for name, depth in unconsumed.items():
        yield Finding(
            "problem",
            "queues",
            f"The queue {name!r} holds {phrases.count(depth, 'message')} and has no consumer.",
            "Start a worker for it, or correct the route that sends tasks there.",
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _app(context: AppContext) -> Iterator[Finding]:
    conf = context.app.conf
    if not context.installed:
        fix = "Call failwell.install(app) where the app is created."
        yield Finding("problem", "settings", "failwell is not installed on this app.", fix)
    if context.app.main in (None, "__main__") and not context.settings.namespace:
        yield Finding(
            "warning",
            "settings",
            "The app has no name, so it shares its journal with every other unnamed app.",
            "Name it, as in Celery('proj'), or set failwell_namespace.",
        )
    if conf.task_always_eager:
        message = "task_always_eager is on, so tasks run in the caller and nothing is recorded."
        yield Finding("warning", "settings", message, "Turn it off outside tests.")
    if not results_in(context.app.backend).enabled:
        message = "There is no result backend, so get() and chords do not work. Reports do."
        yield Finding("warning", "settings", message, "Set result_backend if you need either.")
    if "application/x-python-serialize" in context.accept:
        yield Finding(
            "warning",
            "settings",
            "accept_content allows pickle, so whoever can write to the journal can run code here.",
            "Remove pickle from accept_content, or guard the journal as you guard the broker.",
        )


def _unknown_settings(context: AppContext) -> Iterator[Finding]:
    for key, meant in settings.unknown(context.app.conf):
        fix = f"Rename it to {meant}." if meant else "Remove it."
        yield Finding("warning", "settings", f"{key} is no setting, so it has no effect.", fix)


def _own_settings(context: AppContext) -> Iterator[Finding]:
    for name in ("keep_unsuccessful", "keep_unsuccessful_for", "max_message_bytes"):
        if not getattr(context.settings, name):
            message = f"{settings.PREFIX}{name} is 0, so no run can be resumed."
            yield Finding("warning", "settings", message, "Raise it, or remove it.")
    if context.settings.lease < 3:
        yield Finding(
            "warning",
            "settings",
            f"failwell_lease is {context.settings.lease:g} s, so a short stall of a worker is "
            "enough to have its steps declared lost.",
            "Remove it to get the default of 15 s.",
        )
