import os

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


@pytest.fixture
def warned(caplog):
    from anpd import ignored  # It loads torch, which must come after the variable above.

    ignored.warn_once.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records if record.name == "anpd"]
