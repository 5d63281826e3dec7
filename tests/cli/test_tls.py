import asyncio
from pathlib import Path

import dask
import pytest
from distributed import LocalCluster, Security
from distributed.comm import CommClosedError, connect, listen

from daskmeans.cli import tls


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


def test_broken_connection_leaves_the_others_open():
    async def exchange_after_failure():
        security, accepted = Security.temporary(), asyncio.Queue()
        async with listen("tls://127.0.0.1:0", accepted.put, **security.get_listen_args("scheduler")) as listener:
            options = security.get_connection_args("worker")
            (healthy, healthy_peer), (broken, broken_peer) = [
                (await connect(listener.contact_address, **options), await accepted.get()) for _ in range(2)
            ]
            broken_peer.abort()
            with pytest.raises(CommClosedError):  # noqa: PT012
                while True:
                    await broken.write("ping")
            message, _ = await asyncio.gather(healthy.read(), healthy_peer.write("pong"))
            for comm in healthy, healthy_peer, broken:
                comm.abort()
            return message

    tls.dask_setup()
    assert asyncio.run(exchange_after_failure()) == "pong"
