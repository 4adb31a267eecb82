"""What the workers import: the tasks, watched by Sentry and OpenTelemetry."""

import logging
import os

import sentry_sdk
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from apps.celery_addons.tasks import build
from lab.diary import Diary

diary = Diary(os.environ["ADDONS_FOLDER"])


class SentryToDiary(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            errors = event.get("exception", {}).get("values", ())
            log = event.get("logentry", {}).get("formatted")
            types, trace = [error["type"] for error in errors], event["contexts"]["trace"]
            diary.write(
                "all", "sentry", types=types, log=log, trace=trace["trace_id"], errors=errors
            )
        for item in envelope.items:
            if item.type == "check_in":
                diary.write(item.payload.json["monitor_slug"], "check-in", **item.payload.json)


class SpansToDiary(SpanExporter):
    def export(self, spans):
        for span in spans:
            if span.name.startswith("run/"):
                status, events = span.status.status_code.name, [one.name for one in span.events]
                task_id = span.attributes["messaging.message.id"]
                diary.write(task_id, "span", status=status, events=events)
        return SpanExportResult.SUCCESS


# SDK 2 makes an event of each logged error by default, and SDK 3 of none.
logs = LoggingIntegration(event_level=logging.ERROR if os.environ["ADDONS_LOG_EVENTS"] else None)
sentry_sdk.init(
    dsn="",
    transport=SentryToDiary(),
    integrations=[CeleryIntegration(monitor_beat_tasks=True), logs],
    auto_enabling_integrations=False,
    spotlight=False,
)
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(SpansToDiary()))
CeleryInstrumentor().instrument(tracer_provider=provider)

app = build(os.environ["ADDONS_URL"], diary)
