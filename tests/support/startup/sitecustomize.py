"""Python imports this as it starts, in each process that has this folder on its PYTHONPATH."""

import log_tap

log_tap.install()
