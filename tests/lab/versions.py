"""The one reason for which a test may be left out on an old Celery."""

import celery
import pytest


def needs_celery(version: tuple[int, ...], feature: str) -> None:
    """Skips the rest of a test on a release that does not have this feature."""
    if celery.VERSION[:3] < version:
        pytest.skip(f"Celery has {feature} from {'.'.join(map(str, version))} on")
