import pytest

from daskmeans.algorithms.balancing import boundary, driver


@pytest.fixture(params=["in memory", "by passes"])
def _each_method(request):
    if request.param == "by passes":
        request.getfixturevalue("_small_samples")


@pytest.fixture
def _small_samples(monkeypatch):
    """Make a few thousand rows exceed both the sample and the boundary."""
    monkeypatch.setattr(driver, "MAX_SAMPLE_ROWS", 500)
    monkeypatch.setattr(boundary, "BOUNDARY_ROWS", 1000)
