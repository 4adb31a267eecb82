"""A twin run from start to end: send under faults, let everything end, and look."""

import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from chaos.twin.faults import Faults
from chaos.twin.flows import generate
from chaos.twin.reports import Reports
from chaos.twin.traffic import Traffic

#: In seconds: the time over which the workflows are spread.
SPREAD, SPREAD_SMOKE = 160, 38
#: In seconds from the last fault: long enough for a worker to be given up, if one were to be.
AFTERMATH = 30


def drive(cluster, say):
    options, diary = cluster.options, cluster.diary
    rate = options.workflows / (SPREAD_SMOKE if options.smoke else SPREAD)
    traffic = Traffic(cluster, generate(options.seed, options.workflows), rate)
    faults, stopping = Faults(cluster, traffic, say), threading.Event()
    reports = None if options.plain else Reports(cluster)
    diary.write("schedule", kinds=faults.kinds)
    try:
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(traffic.run, stopping)]
            jobs += [pool.submit(reports.watch, stopping)] if reports else []
            try:
                faults.run(broken=lambda: any(job.done() for job in jobs))
                # The smoke run's last fault is a long one that harms no other worker.
                settled = time.monotonic() + (0 if options.smoke else AFTERMATH)
                with traffic.lull():
                    say(f"Looking at {len(traffic.flights):,} workflows")
            finally:
                stopping.set()
        for job in jobs:
            job.result()
        _look(traffic, reports, settled)
    except Exception:
        diary.write("aborted", error=traceback.format_exc())
    else:
        diary.write("finished")


def _look(traffic, reports, settled):
    sent = [flight for flight in traffic.flights if flight.ids]
    for flight in sent:
        traffic.tell(flight)
    if reports:
        # In threads, since a report waits a moment for a run that seems about to end.
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(reports.ask, sent))
        time.sleep(max(0, settled - time.monotonic()))
        reports.list_unsuccessful()
