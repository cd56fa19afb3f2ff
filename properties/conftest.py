import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st


@pytest.fixture
def refuted():
    """`refuted(prop, *strategies)` passes only if the property fails: each suite's broken twin goes here."""

    def run(prop, *strategies):
        search = settings(
            max_examples=200,
            derandomize=True,
            database=None,
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        with pytest.raises(AssertionError):
            search(given(st.tuples(*strategies))(lambda drawn: prop(*drawn)))()

    return run
