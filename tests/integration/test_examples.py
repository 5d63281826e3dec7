from pathlib import Path

import numpy as np
import pytest
import zarr
from PIL import Image
from sklearn.datasets import load_sample_image

ROOT = Path(__file__).parents[2]


def test_every_example_is_tested_and_documented():
    manual = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/*.md"))
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/integration/test_*examples.py"))
    assert [path for path in ROOT.glob("examples/*.py") if f"def test_{path.stem}(" not in tests] == []
    assert [path for path in ROOT.glob("examples/*.py") if path.name not in manual] == []


def test_quantize_photographs(run_example, tmp_path):
    zarr.create_array(tmp_path / "output/photographs.zarr/china", data=np.ones(1))  # as if from an earlier run
    for name, (*_, psnr) in zip(("china", "flower"), run_example("quantize_photographs"), strict=True):
        with Image.open(f"output/{name}.png") as image:
            assert len(image.getcolors()) == 16
            errors = np.asarray(image.convert("RGB"), float) - load_sample_image(f"{name}.jpg")
        assert 26 < psnr == pytest.approx(10 * np.log10(255**2 / np.mean(errors**2)), abs=0.1)


def test_tshirt_sizes(run_example):
    sizes = np.array(run_example("tshirt_sizes")[1:])
    assert (np.diff(sizes[:, :3], axis=0) > 5).all()
    assert sizes[:, 3].sum() == pytest.approx(100, abs=1)
    assert Path("output/tshirt_sizes.png").exists()


def test_lloyd_max_quantizer(run_example):
    level_counts, errors, *_ = np.array(run_example("lloyd_max_quantizer")[1:]).T
    assert level_counts.tolist() == [2, 4, 8, 16]
    assert errors[0] == pytest.approx(1 - 2 / np.pi, abs=1e-6)


def test_visual_words(run_example):
    assert run_example("visual_words")[-1][-1] > 90


def test_zarr_lake(run_example):
    assert run_example("zarr_lake", "--size", "32MiB")[-1][-1] < 0.2
    assert [path.name for path in Path("output").iterdir()] == ["lake_labels.zarr"]
    np.testing.assert_allclose(np.bincount(zarr.open_array("output/lake_labels.zarr")[:]), 2**18 / 20, rtol=0.05)


def test_compare_seeding(run_example):
    random, *others = (line[0] for line in run_example("compare_seeding", "--seed-count", "9")[1:4])
    assert max(others) < 1.2 < random
