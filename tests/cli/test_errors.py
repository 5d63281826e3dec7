import itertools
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

from daskmeans import KMeans
from daskmeans.io import atomic, results


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.zarr -k 2", "absent.zarr"),
        ("fit points.zarr -k 301", "301"),
        ("fit nan.npy -k 2", "row 17"),
        ("fit nan.npy -k 2 --nan-policy drop", "nan_policy"),
        ("fit cube.npy -k 2", "feature_axis"),
        ("fit points.zarr -k 2 --weights negative.npy", "sample_weight"),
        ("fit points.zarr -k 2 --init kmeans", "init"),
        ("fit points.zarr -k 2 --init wide.npy", "init"),
        ("fit points.zarr -k 2 --n-init many", "n_init"),
        ("fit points.zarr -k 2 --id-column key", "key"),
        ("fit points.zarr -k 2 --distances", "--labels"),
        ("fit points.zarr -k 2 --memory-limit much", "--memory-limit"),
        ("fit points.zarr -k 2 --threads-per-worker 2", "--workers"),
        ("fit points.zarr -k 2 --workers 2 --scheduler tcp://127.0.0.1:0", "cannot be combined"),
        ("predict model.npz wide.npy --labels a.zarr", "features"),
        ("predict model.npz nan.npy --labels a.zarr", "row 17"),
        ("predict model.npz points.zarr --labels a.zarr --nan-policy drop", "nan_policy"),
        ("predict model.npz points.zarr --labels a.zarr --n-nearest 3", "n_nearest"),
        ("predict model.npz points.zarr --labels model.npz --overwrite", "MODEL"),
        ("update model.npz nan.npy", "row 17"),
        ("predict corrupt.npz points.zarr --labels a.zarr", "corrupt.npz"),
        ("info corrupt.npz", "corrupt.npz"),
    ],
)
def test_bad_input_gives_one_message(run_cli, points, command, message):
    KMeans(2).fit(points).save("model.npz")
    Path("corrupt.npz").write_bytes(Path("model.npz").read_bytes()[:300])
    np.save("nan.npy", np.where(np.arange(300)[:, None] == 17, np.nan, points))
    np.save("cube.npy", np.ones((4, 4, 4)))
    np.save("wide.npy", np.ones((2, 5)))
    np.save("negative.npy", -np.ones(300))
    before = set(Path().iterdir())
    result = run_cli(f"{command} --json", exit_code=1)
    assert message in result.stderr.partition("error: ")[2]
    assert "--traceback" not in result.stderr
    assert result.stdout == ""
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--labels old.csv", "--overwrite"),
        ("--centers old.csv", "--overwrite"),
        ("--model old.csv", "--overwrite"),
        ("--labels points.zarr --overwrite", "is the input"),
        ("--weights weights.npy --model weights.npy --overwrite", "is the input"),
        ("--labels a.csv --centers a.csv", "--labels and --centers"),
        ("--labels a.npy --distances", "one unnamed array"),
        ("--model points.zarr/c/0/0 --overwrite", "Zarr store"),
        ("--labels out.zarr/run --distances --centers out.zarr/run_distance", "both write"),
        ("--model a.npz --checkpoint ./a.npz", "both write"),
        ("--exemplars old.csv", "--overwrite"),
        ("--labels a.txt", "format"),
        ("--model old.csv/model.npz", "Not a directory"),
    ],
)
def test_outputs_are_checked_before_the_fit(run_cli, monkeypatch, flags, message):
    monkeypatch.setattr(KMeans, "fit", lambda *_, **__: pytest.fail("The fit started."))
    Path("old.csv").write_text("old")
    np.save("weights.npy", np.ones(300))
    assert message in run_cli(f"fit points.zarr -k 3 {flags}", exit_code=1).stderr
    assert Path("old.csv").read_text() == "old"


def test_corrupt_chunk_is_named(run_cli):
    Path("points.zarr/c/1/0").write_bytes(b"corrupt")
    assert "points.zarr" in run_cli("fit points.zarr -k 3", exit_code=1).stderr
    with pytest.raises(ValueError, match=r"points\.zarr"):
        run_cli("fit points.zarr -k 3 --traceback")


def test_model_survives_a_failed_label_write(run_cli, monkeypatch):
    def fail_write(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(results, "write_output", fail_write)
    assert "No space" in run_cli("fit points.zarr -k 3 --labels a.zarr --model m.npz", exit_code=1).stderr
    assert KMeans.load("m.npz").cluster_sizes_.tolist() == [100] * 3


def test_unreachable_scheduler(run_cli):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        result = run_cli(f"fit points.zarr -k 3 --scheduler {address} --connect-timeout 0.2", exit_code=1)
    assert f"Cannot connect to the scheduler at {address}" in result.stderr


def test_sigterm_during_a_save_keeps_the_last_checkpoint(run_cli, run_json, monkeypatch):
    flush_counter = itertools.count()

    def terminate_on_third_save(path):
        if path.is_file() and next(flush_counter) == 2:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(atomic, "_flush_to_disk", terminate_on_third_save)
    command = "fit points.zarr -k 9 --algorithm lloyd --tol 0 --random-state 0"
    run_cli(f"{command} --checkpoint state.npz", exit_code=143)
    assert sorted(path.name for path in Path().iterdir()) == ["points.zarr", "state.npz"]
    resumed, undisturbed = run_json(f"{command} --checkpoint state.npz"), run_json(command)
    assert (resumed["inertia"], resumed["cluster_sizes"]) == (undisturbed["inertia"], undisturbed["cluster_sizes"])
