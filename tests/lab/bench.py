"""A lab on the worker of ``failwell.testing``."""

from failwell.testing import Worker
from lab.rig import Lab
from support.ports import HOST, free_port


class Bench(Lab):
    """A lab whose server does not exist."""

    def __init__(self, **settings):
        nowhere = f"redis://{HOST}:{free_port()}"
        super().__init__(nowhere, nowhere, **settings)
        self.test_worker = self.enter_context(Worker(self.app))

    def new_app(self):
        return getattr(self, "app", None) or super().new_app()

    def ended(self, reference):
        self.test_worker.drain()
        return self.report(reference)
