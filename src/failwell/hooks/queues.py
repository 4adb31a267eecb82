"""Notes which queue each message comes from, which neither broker says."""

from functools import partial
from typing import Any

from failwell.context import AppContext


def watch_queues(context: AppContext) -> None:
    amqp = context.app.amqp
    if not issubclass(amqp.Consumer, _ConsumerHooks):
        amqp.Consumer = type(
            "Consumer", (_ConsumerHooks, amqp.Consumer), {"failwell_context": context}
        )


class _ConsumerHooks:
    failwell_context: AppContext

    def _basic_consume(self, queue: Any, *args: Any, **options: Any) -> Any:
        """kombu gives every queue the same callback."""
        vars(self)["_receive_callback"] = partial(self._failwell_receive, queue.name)
        try:
            return super()._basic_consume(queue, *args, **options)  # type: ignore[misc]
        finally:
            del vars(self)["_receive_callback"]

    def _failwell_receive(self, queue: str, message: Any) -> Any:
        self.failwell_context.delivering = queue
        return super()._receive_callback(message)  # type: ignore[misc]
