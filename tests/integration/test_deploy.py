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
from distributed import Client, Security

from tests.support.faults import wait_until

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


def run_containers(commands, variables, environment):
    """Run a scheduler, a worker and a job, with their addresses moved to loopback and their URLs to local paths."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    replacements = {
        r"\$\{\w+:-([^}]*)\}": r"\1",
        r"\$\(DASK_WORKER_NAME\)": "worker",
        r"0\.0\.0\.0|(?<=//)(daskmeans-)?scheduler": "127.0.0.1",
        r"\b8787\b": "0",
        r"\b8786\b": str(port),
        "s3://lake/|/credentials/": "",
    }

    def localize_text(text):
        for pattern, replacement in replacements.items():
            text = re.sub(pattern, replacement, text)
        return text

    def is_listening():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    environment = environment | {name: localize_text(value) for name, value in variables.items()}
    *servers, job = (list(map(localize_text, each.split() if isinstance(each, str) else each)) for each in commands)
    with ExitStack() as stack:
        for command in servers:
            stack.callback(stack.enter_context(subprocess.Popen(command, env=environment)).terminate)
            wait_until(is_listening)
        subprocess.run([*job, "--connect-timeout=60"], env=environment, check=True, timeout=120)
        other = Security.temporary()
        security = Security(tls_ca_file="tls.pem", tls_client_cert=other.tls_client_cert + other.tls_client_key)
        with pytest.raises(OSError):  # noqa: PT011
            Client(f"tls://127.0.0.1:{port}", security=security, timeout=0.5)


def test_compose_commands(environment):
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    assert not any({"ports", "network_mode"} & service.keys() for service in services.values())
    variables = services["job"]["environment"]
    assert all(service["environment"] == variables for service in services.values())
    run_containers([services[name]["command"] for name in ("scheduler", "worker", "job")], variables, environment)
    assert Path("tls.pem").stat().st_mode & 0o777 == 0o600
    assert_labels_written()


def test_kubernetes_commands(environment):
    """In place of Kubernetes, kubectl saves the secret and the manifest."""
    write_script(Path("bin/kubectl"), 'case $1 in create) cat >tls.pem;; apply) cp "$3" applied.yaml;; esac')
    subprocess.run([ROOT / "deploy/kubernetes.sh"], env=environment, check=True)
    policy, job = yaml.safe_load_all(Path("applied.yaml").read_text())
    cluster = job["spec"]["cluster"]["spec"]
    assert cluster["scheduler"]["service"]["type"] == "ClusterIP"
    assert policy["spec"]["podSelector"]["matchLabels"] == {"dask.org/cluster-name": job["metadata"]["name"]}
    pods = cluster["scheduler"], cluster["worker"], job["spec"]["job"]
    containers = [pod["spec"]["containers"][0] for pod in pods]
    assert all(container["env"] == containers[0]["env"] for container in containers)
    variables = {variable["name"]: variable["value"] for variable in containers[0]["env"]}
    run_containers([container["args"] for container in containers], variables, environment)
    assert_labels_written()


def run_slurm_script(srun_body, environment, **variables):
    write_script(Path("bin/srun"), srun_body)
    environment |= {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "1", **variables}
    return subprocess.run(
        [ROOT / "deploy/slurm.sh", "points.zarr", "-k", "64", "--labels", "labels.zarr"],
        env=environment | {"SCHEDULER_HOST": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_slurm_script_runs_over_tls(environment):
    """The script generates the certificates. In place of Slurm, srun starts its command once."""
    result = run_slurm_script(
        'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"', environment, SLURM_MEM_PER_CPU="2048"
    )
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"(tcp|tls)://127", Path("dask-1.log").read_text())) == {"tls"}
    assert not list(Path().glob(".daskmeans-*"))
    assert_labels_written()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "16000", "SLURM_TASKS_PER_NODE": "4(x20),10,3"}, "1200MiB"),
        ({"SLURM_MEM_PER_NODE": "0"}, "auto"),
    ],
)
def test_slurm_script_divides_memory_and_ends_with_its_workers(environment, variables, expected):
    result = run_slurm_script('echo "$@"; sleep 1', environment, **variables)
    assert f"--memory-limit {expected} " in Path("dask-1.log").read_text()
    assert result.returncode == 1
    assert "all workers have exited" in result.stderr
