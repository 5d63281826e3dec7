"""The documentation's ``python`` blocks and the docstrings' examples run, and its links resolve."""

import doctest
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import daskmeans

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if find_samples(page)], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":  # It clusters a store that the reader has.
        zarr.create_array("points.zarr", data=np.random.default_rng(0).random((1000, 4)))
    exec(compile("\n".join(find_samples(page)), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", daskmeans.__all__)
def test_docstring_examples(name):
    value, runner = getattr(daskmeans, name), doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(value, extraglobs=vars(sys.modules[value.__module__])):
        assert runner.run(example).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_parameter_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in daskmeans.KMeans().get_params() if f"| `{name}` |" not in reference] == []
