"""Writes down what failwell tells a client about the runs."""

from contextlib import suppress

import failwell
from failwell.context import AppContext
from failwell.errors import JournalUnavailable
from failwell.operate import browse


class Reports:
    def __init__(self, cluster):
        self.diary, self.app = cluster.diary, cluster.client()
        self._listed = set()

    def watch(self, stopping):
        """A run can be called failed for a while, and succeeded in the end."""
        while not stopping.wait(1):
            with suppress(JournalUnavailable):
                self.list_unsuccessful()

    def list_unsuccessful(self):
        wanted = browse.Filter(states=[browse.UNSUCCESSFUL])
        for run in browse.runs(AppContext.of(self.app), wanted):
            if run.id not in self._listed:
                self._listed.add(run.id)
                self.diary.write("listed", id=run.id, state=run.state)

    def ask(self, flight):
        number, ids = flight.order.flow.number, flight.ids
        try:
            run = failwell.report(ids[0] if isinstance(ids, list) else ids, app=self.app)
        except failwell.UnknownRun:  # As when only workers without failwell saw it.
            self.diary.write("report", flow=number, state="unknown", steps={})
            return
        steps = {step.id: step.state for step in run.steps}
        self.diary.write("report", flow=number, id=run.id, state=run.state, steps=steps)
