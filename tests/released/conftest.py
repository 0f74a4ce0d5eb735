"""What d492f83 and ae4778e released must keep working. If a test fails, mend the code, not the fixture."""

import pytest

from tests.released import scenes


@pytest.fixture
def root(tmp_path):
    """A copy of the fixtures that the test may change."""
    return scenes.unpack(tmp_path)


@pytest.fixture
def fixed_decoder_versions():
    with scenes.fixed_decoder_versions():
        yield
