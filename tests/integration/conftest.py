import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Run an example as a script in an empty directory, and return the numbers in each line that it prints."""

    def run_example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *arguments])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
        assert exit_info.value.code == 0
        lines = capsys.readouterr().out.replace(",", "").splitlines()
        return [list(map(float, re.findall(r"\d+(?:\.\d+)?", line))) for line in lines]

    return run_example
