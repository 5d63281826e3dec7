"""Checkpoints that the first release wrote resume from their centers."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from daskmeans import KMeans
from tests.support.oracles import assert_consistent

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = (np.arange(6000 * 3) * 7919 % 1009).reshape(6000, 3).astype(float)


@pytest.mark.parametrize(("algorithm", "entry"), [("auto", "fit/run/centers"), ("lloyd", "fit/run/lloyd/centers")])
def test_version_1_checkpoint_resumes_from_its_centers(tmp_path, algorithm, entry):
    path = shutil.copy(FIXTURES / f"checkpoint-version-1-{algorithm}.npz", tmp_path)
    saved_centers = np.load(path)[entry]
    model = KMeans(5, algorithm=algorithm, random_state=0, checkpoint=path).fit(ROWS)
    expected = KMeans(5, init=saved_centers, algorithm="lloyd").fit(ROWS)
    assert_consistent(model, ROWS)
    np.testing.assert_array_equal(model.labels_, expected.labels_)
