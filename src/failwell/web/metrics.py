"""``/metrics``. It is read from the journal, so any one process speaks for all the workers."""

from collections import Counter
from collections.abc import Iterator, Mapping

from flask import Blueprint, Response, request
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from failwell.context import AppContext
from failwell.core.redaction.redact import one_line
from failwell.operate import browse
from failwell.web.rendering import dashboard

routes = Blueprint("metrics", __name__)

#: Only the largest causes get a series each.
_CAUSES = 100


def _family(
    name: str, about: str, labels: str, values: Mapping[tuple[str, ...], int]
) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"failwell_{name}", about, labels=labels.split())
    for key, value in sorted(values.items()):
        family.add_metric([one_line(label) for label in key], value)
    return family


class _Journal(Collector):
    def __init__(self, context: AppContext) -> None:
        self.context = context

    def collect(self) -> Iterator[Metric]:
        context = self.context
        endings, causes = browse.endings(context), browse.causes(context)
        by_kind = Counter(dict.fromkeys(browse.KINDS, 0))
        by_kind.update(cause.kind for cause in causes)
        yield _family(
            "step_endings_total",
            "Steps that have ended.",
            "task state",
            {(task, state): number for (task, state), number in endings.items()},
        )
        yield _family(
            "lost_steps_total",
            "Steps whose process died.",
            "",
            {(): sum(number for (_, state), number in endings.items() if state == "lost")},
        )
        yield _family(
            "open_causes",
            "Causes with runs that are neither resumed successfully nor dismissed.",
            "kind",
            {(kind,): number for kind, number in by_kind.items()},
        )
        yield _family(
            "cause_runs",
            "Runs of each of the largest open causes.",
            "cause kind task type",
            {(one.id, one.kind, one.task, one.type): one.runs for one in causes[:_CAUSES]},
        )
        yield _family(
            "runs",
            "Runs that the journal holds.",
            "state",
            {(state,): number for state, number in browse.totals(context).items()},
        )
        stalled = sum(cause.runs for cause in causes if cause.kind == "stalled")
        yield _family("stalled_runs", "Running runs that cannot advance.", "", {(): stalled})
        size, workers = context.store.usage().bytes, len(browse.workers(context))
        yield _family("journal_bytes", "The journal's estimated size.", "", {(): size})
        yield _family(
            "evicted_failed_runs_total",
            "Failed runs that a full journal dropped, so that they cannot be resumed.",
            "",
            {(): context.store.losses().runs},
        )
        yield _family("workers", "Live workers with failwell.", "", {(): workers})


@routes.get("/metrics")
def metrics() -> Response:
    registry = CollectorRegistry()
    registry.register(_Journal(dashboard().context))
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return Response(encode(registry), content_type=content_type)
