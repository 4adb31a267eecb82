"""A process that sends workflows, with or without failwell."""

import multiprocessing
import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor

from celery.result import GroupResult

from chaos.clients import as_client
from chaos.diary import Diary
from chaos.twin.tasks import as_json, build, canvas_of

# The state of the sending process.
_apps, _frozen = [], {}


class Sender(ProcessPoolExecutor):
    def __init__(self, folder, settings, plain):
        spawn = multiprocessing.get_context("spawn")
        super().__init__(1, spawn, _start, (folder, settings, plain))
        self.submit(bool)  # Starts the process now.

    def send(self, order):
        """The workflow's final id, or a list of them if it ends in a group."""
        flow = order.flow
        return self.submit(_send, flow.number, as_json(flow.tree), order.times > 1).result()


def _start(folder, settings, plain):
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # A host of its own, for the writes that it puts by during an outage.
    tempfile.tempdir = tempfile.mkdtemp(prefix="sender-", dir=folder)
    _apps.append(as_client(build(Diary(folder), settings, plain)))


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _send(number, tree, frozen):
    workflow = _frozen[number] if number in _frozen else canvas_of(_apps[0], number, tree)
    if frozen and number not in _frozen:
        workflow.freeze()
        _frozen[number] = workflow
    result = workflow.apply_async()
    return [one.id for one in result.results] if isinstance(result, GroupResult) else result.id
