"""Progress in batch jobs, terminals and notebooks, and scikit-learn's callbacks."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.callback import FitCallback, ProgressBar, ScoringMonitor

from daskmeans import KMeans, progress
from daskmeans.progress import show_progress, track_pass, track_stage
from tests.support.workload import PARAMETERS

FINAL_STATUS = r"100%, [\d,]+ rows/s, 0:00:00 remaining"


@pytest.fixture(autouse=True)
def _reset_terminal_variables(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def test_long_pass_prints_its_rate_and_remaining_time_at_intervals(clock, capsys):
    with show_progress(), track_pass("lloyd", 30_000) as advance:
        for _ in range(30):
            clock.seconds += 1
            advance(1000)
    assert capsys.readouterr().err.splitlines() == [
        "pass 1 (lloyd): 33%, 1,000 rows/s, 0:00:20 remaining",
        "pass 1 (lloyd): 67%, 1,000 rows/s, 0:00:10 remaining",
        "pass 1 (lloyd): 100%, 1,000 rows/s, 0:00:00 remaining",
    ]


def test_short_passes_print_one_line_per_second(clock, capsys):
    with show_progress():
        for _ in range(2000):
            with track_pass("lloyd", 10) as advance:
                clock.seconds += 2**-10
                advance(10)
    assert re.findall(r"pass (\d+)", capsys.readouterr().err) == ["1", "1025", "2000"]


def test_stages_need_no_total_and_can_be_nested(clock, capsys):
    with show_progress(), track_stage("search", unit="rounds") as advance_search:
        clock.seconds += 10
        advance_search(2)
        with track_stage("splits", 1000, "clusters") as advance:
            clock.seconds += 10
            advance(250)
    assert capsys.readouterr().err.splitlines() == [
        "search: 2 rounds, 0:00:10 elapsed",
        "splits: 25%, 25 clusters/s, 0:00:30 remaining",
        "splits: 100%, 25 clusters/s, 0:00:00 remaining",
        "search: 100%, 0.10 rounds/s, 0:00:00 remaining",
    ]


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
@pytest.mark.usefixtures("residency")
def test_fit_reports_each_stage(request, store_path, capsys, scheduler):
    if scheduler == "cluster":
        request.getfixturevalue("client")
    KMeans(**PARAMETERS, verbose=True).fit(store_path)
    output, errors = capsys.readouterr()
    assert {"seeding", "lloyd"} <= set(re.findall(rf"(?m)^pass \d+ \((\w+)\): {FINAL_STATUS}$", errors))
    assert not output
    assert "\x1b" not in errors


def test_fit_is_silent_by_default(store_path, capsys):
    KMeans(**PARAMETERS).fit(store_path)
    assert capsys.readouterr() == ("", "")


def test_terminal_gets_a_bar(rows, capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    KMeans(**PARAMETERS, verbose=True).fit(rows)
    assert re.search(rf"\(lloyd\) .*━{{20}}.* {FINAL_STATUS}", capsys.readouterr().err)


def test_notebook_gets_one_rewritten_line(rows, capsys, monkeypatch):
    monkeypatch.setattr("builtins.get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    KMeans(**PARAMETERS, verbose=True).fit(rows)
    assert re.fullmatch(rf"(\r[^\r\n]+)*\rpass \d+ \(lloyd\): {FINAL_STATUS} *\n", capsys.readouterr().err)


@pytest.mark.parametrize("algorithm", ["lloyd", "auto"])
@pytest.mark.usefixtures("client")
def test_scikit_learn_callbacks(store_path, capsys, algorithm):
    monitor = ScoringMonitor(scoring_train={"score": lambda estimator, X, *_, **__: estimator.score(X)})
    model = KMeans(**PARAMETERS | {"algorithm": algorithm}).set_callbacks(monitor, ProgressBar()).fit(store_path)
    scores = [entry["score"] for entry in monitor.get_logs().train_scores if entry["task_name"] == "iteration"]
    np.testing.assert_allclose(scores, [-entry["inertia"] for entry in model.history_ if entry["stage"] == "lloyd"])
    assert "KMeans - fit" in capsys.readouterr().out


class StopAfterTwoIterations(FitCallback):
    iteration_count = 0

    def on_fit_task_end(self, estimator, context):
        self.iteration_count += context.task_name == "iteration"
        return self.iteration_count == 2


@pytest.mark.usefixtures("client")
def test_callback_stops_the_fit_with_consistent_results(store_path):
    model = KMeans(**PARAMETERS).set_callbacks(StopAfterTwoIterations()).fit(store_path)
    assert model.n_iter_ == 2
    assert model.inertia_ == -model.score(store_path)
    np.testing.assert_array_equal(np.bincount(model.labels_.compute()), model.cluster_sizes_)
