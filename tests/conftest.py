import pytest
from hypothesis import HealthCheck, settings

from amp import backends

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    with backends.use(request.param) as module:
        yield module
