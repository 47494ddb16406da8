import functools

import pytest

from tests.distributed.launch import Job, checks_of

MODULES = {
    2: ("replicas", "stages", "compiled", "devices"),
    3: ("replicas", "stages"),
    4: ("replicas", "stages", "devices"),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return functools.cache(lambda n: Job(n, MODULES[n], tmp_path_factory.mktemp("job")))


@pytest.mark.parametrize(
    ("ranks", "check"),
    [(n, check) for n, modules in MODULES.items() for check in checks_of(*modules)],
)
def test_on_every_rank(job, ranks, check):
    job(ranks).assert_passed(check)
