"""Run the commands in deploy/ as local processes on loopback."""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml
import zarr

ROOT = Path(__file__).resolve().parents[2]


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """An environment with the image's commands, in a working directory that holds points.zarr."""
    monkeypatch.chdir(tmp_path)
    zarr.create_array("points.zarr", data=np.random.default_rng(0).normal(size=(500, 3)), chunks=(100, 3))
    (directory := tmp_path / "bin").mkdir()
    for name, module in {"python": "", "dask": "-m dask", "daskmeans": "-m daskmeans"}.items():
        write_script(directory / name, f'exec {shlex.quote(sys.executable)} {module} "$@"')
    return os.environ | {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}


def assert_labels_written():
    labels = zarr.open_array("labels.zarr", mode="r")[:]
    assert (labels.shape, len(set(labels))) == ((500,), 64)


def run_containers(scheduler, worker, job, environment):
    """Run three commands with their addresses moved to free ports on loopback, and their URLs to local paths."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    environment = environment | {"DASK_SCHEDULER_ADDRESS": f"tcp://127.0.0.1:{port}", "DASK_WORKER_NAME": "worker"}
    replacements = {
        r"\$\{\w+:-([^}]*)\}": r"\1",
        r"\$\((\w+)\)": lambda match: environment[match[1]],
        r"0\.0\.0\.0|(?<=//)scheduler": "127.0.0.1",
        r"\b8787\b": "0",
        r"\b8786\b": str(port),
        "s3://lake/": "",
    }

    def localize_command(command):
        arguments = command.split() if isinstance(command, str) else command
        for pattern, replacement in replacements.items():
            arguments = [re.sub(pattern, replacement, argument) for argument in arguments]
        return arguments

    with ExitStack() as stack:
        for command in scheduler, worker:
            process = stack.enter_context(subprocess.Popen(localize_command(command), env=environment))
            stack.callback(process.terminate)
        subprocess.run([*localize_command(job), "--connect-timeout=60"], env=environment, check=True, timeout=120)


def test_compose_commands(environment):
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    assert not any({"ports", "network_mode"} & service.keys() for service in services.values())
    run_containers(*(services[name]["command"] for name in ("scheduler", "worker", "job")), environment)
    assert_labels_written()


def test_kubernetes_commands(environment):
    policy, job = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    cluster = job["spec"]["cluster"]["spec"]
    assert cluster["scheduler"]["service"]["type"] == "ClusterIP"
    assert policy["spec"]["podSelector"]["matchLabels"] == {"dask.org/cluster-name": job["metadata"]["name"]}
    pods = cluster["scheduler"], cluster["worker"], job["spec"]["job"]
    run_containers(*(pod["spec"]["containers"][0]["args"] for pod in pods), environment)
    assert_labels_written()


def run_slurm_script(srun_body, environment):
    write_script(Path("bin/srun"), srun_body)
    environment |= {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_CPU": "2048"}
    return subprocess.run(
        [ROOT / "deploy/slurm.sh", "points.zarr", "-k", "64", "--labels", "labels.zarr"],
        env=environment | {"SCHEDULER_HOST": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_slurm_script_runs_over_tls(environment):
    """The script generates the certificates. In place of Slurm, srun starts its command once."""
    result = run_slurm_script('while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"', environment)
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"(tcp|tls)://127", Path("dask-1.log").read_text())) == {"tls"}
    assert not list(Path().glob(".daskmeans-*"))
    assert_labels_written()


def test_slurm_script_ends_when_the_workers_have_exited(environment):
    result = run_slurm_script("sleep 1", environment)
    assert result.returncode == 1
    assert "all workers have exited" in result.stderr
