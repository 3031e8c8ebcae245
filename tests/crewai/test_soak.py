import pytest

from tests.core.test_soak import assert_soak_passes
from tests.crewai.kit import needs_flows


@needs_flows
@pytest.mark.timeout(240)
def test_a_short_soak_ends_right_and_returns_to_level():
    assert_soak_passes("crewai", runs=100, at_once=20)
