"""Runs moto's server with one SQS request at a time.

Its queues have no lock. Requests that meet can lose a message or get a 500, which ends a worker.
"""

import threading

from moto.server import main
from moto.sqs.models import Queue
from moto.sqs.responses import SQSResponse

turn = threading.Condition()
call_action = SQSResponse.call_action


def call_in_turn(response):
    with turn:
        turn.notify_all()  # A long poll looks again once this request is over.
        return call_action(response)


if __name__ == "__main__":
    SQSResponse.call_action = call_in_turn
    Queue.wait_for_messages = lambda queue, timeout: turn.wait(0.1)
    main()
