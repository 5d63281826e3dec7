from pathlib import Path

import dask
from distributed import LocalCluster, Security


def test_tls_scheduler_uses_the_dask_configuration(run_cli, run_json):
    security = Security.temporary()
    Path("ca.pem").write_text(security.tls_ca_file)
    Path("client.pem").write_text(security.tls_client_cert + security.tls_client_key)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False, "n_workers": 1}
    with LocalCluster(protocol="tls", security=security, **options) as cluster:
        command = f"fit points.zarr -k 3 --scheduler {cluster.scheduler_address}"
        assert "distributed.comm.tls" in run_cli(f"{command} --connect-timeout 0.5", exit_code=1).stderr
        with dask.config.set(
            {"distributed.comm.tls.ca-file": "ca.pem", "distributed.comm.tls.client.cert": "client.pem"}
        ):
            assert run_json(command)["cluster_sizes"] == [100] * 3
        assert cluster.scheduler.n_tasks > 0
