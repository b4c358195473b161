import pytest

from tests.display.capture import Capture, using


@pytest.fixture
def sink():
    with using(Capture()) as sink:
        yield sink
