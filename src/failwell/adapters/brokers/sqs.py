"""Amazon SQS as the broker. What a delivery says of itself is read in ``core/message.py``."""

from functools import partial
from typing import Any

from failwell.adapters.brokers.base import Broker, Glance
from failwell.core.message import RECEIVE_COUNT, Message
from failwell.core.ticket import digest

#: For five minutes, a FIFO queue accepts and drops any message that repeats this property.
_DEDUPLICATION = "MessageDeduplicationId"
_COUNTS = [f"ApproximateNumberOfMessages{which}" for which in ("", "NotVisible", "Delayed")]


class SQS(Broker):
    counts_roughly = True
    # The most that SQS allows, since a queue that kombu did not make has a timeout of its own.
    keeps_back = 12 * 3600.0

    def impatient_options(self) -> dict[str, Any]:
        given = (self.connection.transport_options or {}).get("client-config") or {}
        limits = {"connect_timeout": 5, "read_timeout": 5, "retries": {"total_max_attempts": 1}}
        return {"client-config": given | limits}

    def glance(self, queue: str) -> Glance | None:
        """kombu's own ways to a queue would make one that is missing."""
        channel: Any = self.connection.default_channel
        name = channel.canonical_queue_name(queue)
        if name not in channel._queue_cache:
            channel._update_queue_cache(name)
        if (url := channel._queue_cache.get(name)) is None:
            return None if channel.predefined_queues else Glance(0)
        found = channel.sqs(queue=name).get_queue_attributes(QueueUrl=url, AttributeNames=_COUNTS)
        depth, in_flight, delayed = (int(found["Attributes"][count]) for count in _COUNTS)
        return Glance(depth, None, str(in_flight), in_flight, delayed)

    def prepare_to_consume(self, channel: Any) -> None:
        """Before 5.6, kombu does not always ask for the count of receives."""
        if hasattr(channel, "get_message_attributes"):
            return
        plain, plain_async = channel.sqs, channel.asynsqs

        def sqs(queue: str | None = None) -> Any:
            client = plain(queue=queue)
            event = "provide-client-params.sqs.ReceiveMessage"
            client.meta.events.register(event, _ask_for_count, unique_id=__name__)
            return client

        def asynsqs(queue: str | None = None) -> Any:
            client = plain_async(queue=queue)
            vars(client)["_create_json_request"] = partial(_json_request, client)
            return client

        vars(channel).update(sqs=sqs, asynsqs=asynsqs)

    def properties_to_resend(self, message: Message) -> dict[str, Any]:
        """Without its own id, kombu gives it a new one."""
        return {name: one for name, one in message.properties.items() if name != _DEDUPLICATION}

    def options_after_resume(self, options: dict[str, Any], resumed: int) -> dict[str, Any]:
        if _DEDUPLICATION not in options:
            return {}
        return {_DEDUPLICATION: digest(options[_DEDUPLICATION], resumed, size=16)}

    def is_too_large(self, error: Exception) -> bool:
        return "Message must be shorter than" in str(error)


def _ask_for_count(params: dict[str, Any], **_: Any) -> None:
    params["AttributeNames"] = sorted({*params.get("AttributeNames", ()), RECEIVE_COUNT})


def _json_request(client: Any, operation: str, params: dict[str, Any], url: str) -> Any:
    if operation == "ReceiveMessage":
        _ask_for_count(params)
    return type(client)._create_json_request(client, operation, params, url)
