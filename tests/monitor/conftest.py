import pytest

from nbkit.display.sinks import StreamSink
from tests.display.capture import Capture, using


@pytest.fixture
def sink():
    with using(Capture()) as sink:
        yield sink


@pytest.fixture
def script():
    """Output as in a script whose output goes to a file."""
    with using(StreamSink()):
        yield
