"""What a run was asked to be, and the times that follow from the documented promises."""

from dataclasses import dataclass

#: The broker, and the server of the results, in which failwell finds room for its journal.
SETUPS = {
    "redis": ("Redis", "Redis"),
    "rabbitmq": ("RabbitMQ", "Redis"),
    "postgres": ("Redis", "Postgres"),
}
#: In leases: how long a silent worker is waited for, with no proof of its death.
DOUBT = 8


@dataclass(frozen=True)
class Options:
    setup: str = "redis"
    workflows: int = 10_000
    seed: int = 1
    without: str | None = None
    smoke: bool = False

    @property
    def on_redis(self):
        return SETUPS[self.setup][0] == "Redis"

    @property
    def lease(self):
        return 2 if self.smoke else 15

    @property
    def stalled_after(self):
        return 4 if self.smoke else 120

    @property
    def patience(self):
        """In seconds: the silence within which, with no fault, a run must move or be stalled.

        That is a death with no proof, the lease after an outage, and then a stall, whose cause
        opens within half as long again.
        """
        return (DOUBT + 1) * self.lease + 1.5 * self.stalled_after

    @property
    def settings(self):
        """Beside the servers' URLs."""
        if not self.smoke:
            return {}
        ours = {"failwell_lease": self.lease, "failwell_stalled_after": self.stalled_after}
        return ours | {"worker_lost_wait": 1}
