"""Starts several workers in the time of one."""

from concurrent.futures import ThreadPoolExecutor


def start_together(lab, *each):
    """Each is the options of ``Lab.worker``."""
    with ThreadPoolExecutor(len(each)) as threads:
        return [*threads.map(lambda options: lab.worker(**options), each)]
