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


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on a real GPU")


@pytest.fixture(scope="module")
def cp(request):
    """CuPy with --gpu, and otherwise its stand-in, which runs the CUDA kernels on the host."""
    if request.config.getoption("--gpu"):
        from amp.backends.cuda import driver

        driver.architecture()
        yield driver.cupy
    else:
        from tests.cuda.emulator import emulated

        with emulated() as stand_in:
            yield stand_in


@pytest.fixture
def emulator(request, cp):
    """The emulated GPU's counters and settings, from zero."""
    if request.config.getoption("--gpu"):
        pytest.skip("it needs the emulator's counters, sanitizers or second GPU")
    from tests.cuda.emulator.streams import STATE

    STATE.reset()
    yield STATE
    STATE.reset()
