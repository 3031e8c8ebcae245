import pytest

from tests.core.test_soak import assert_soak_passes
from tests.langgraph.kit import needs_async_config, since


@since(1, 3)  # It is long, so it runs only on the newest release.
@needs_async_config
@pytest.mark.timeout(240)
def test_a_short_soak_ends_right_and_returns_to_level():
    assert_soak_passes("langgraph", runs=800, at_once=100)
