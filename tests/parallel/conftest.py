import pytest

from tests.parallel import runs


@pytest.fixture(autouse=True)
def no_run_left(request):
    yield
    for name in {"group", "group4"} & set(request.fixturenames):
        request.getfixturevalue(name).run(runs.end)
