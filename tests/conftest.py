import math
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Threads that spin would starve the other test processes.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def real_thread_limit():
    """Hide this machine's quota and affinity mask, which would show in `slowed_by`. Yield the hidden function."""
    from anpd import machine

    real = machine.thread_limit
    with mock.patch.object(machine, "thread_limit", lambda: math.inf):
        yield real


@pytest.fixture
def warned(caplog):
    from anpd.warn import warn_once  # anpd loads torch, which must come after the variable above.

    warn_once.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records if record.name == "anpd"]
