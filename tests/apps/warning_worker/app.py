import logging
import os

from celery import Celery, signals

app = Celery("noisy", broker=os.environ["NOISY_URL"], backend=os.environ["NOISY_URL"])
# So that nothing of it is in the worker's output.
logger = logging.getLogger("failwell")
logger.propagate = False
logger.addHandler(logging.NullHandler())

signals.worker_init.connect(lambda **_: logger.warning("starting"), weak=False)
signals.worker_shutdown.connect(lambda **_: logger.warning("stopping"), weak=False)


@app.task(name="say")
def say(text, level):
    logger.log(level, text, exc_info=KeyError("rye") if level == logging.ERROR else None)
