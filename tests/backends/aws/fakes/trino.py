"""Athena's SQL on Trino, a relative of Athena's engine, started on loopback."""

import os
import subprocess
import uuid
from contextlib import contextmanager
from functools import partial

import httpx

from banditflow.demo.home import free_port, write
from tests.live.airflow import eventually


@contextmanager
def trino(prefix, folder, large=False):
    """`prefix` is a conda environment with trino-server. Gives an Athena engine with a `port`."""
    server, port = prefix / "opt" / "trino-server", free_port()
    url = f"http://127.0.0.1:{port}"
    (folder / "plugin").mkdir()
    (folder / "plugin" / "hive").symlink_to(server / "plugin" / "hive")
    settings = {
        "node.environment": "test",
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
        "coordinator": "true",
        "http-server.http.port": port,
        "discovery.uri": url,
        "plugin.dir": folder / "plugin",
    }
    if large:
        settings |= {
            "query.max-memory-per-node": "8GB",
            "spill-enabled": "true",  # as in Athena
            "spiller-spill-path": folder / "spill",
            # Trino counts about half of what its groups hold, so by default the heap fills before it spills.
            "memory-revoking-threshold": 0.5,
            "memory-revoking-target": 0.3,
        }
    hive = {
        "connector.name": "hive",
        "hive.metastore": "file",
        "hive.metastore.catalog.dir": f"file://{folder}/hive",
    }
    for name, pairs in {"config": settings, "catalog/hive": hive | {"hive.security": "allow-all"}}.items():
        write(
            folder / "etc" / f"{name}.properties", "".join(f"{key}={value}\n" for key, value in pairs.items())
        )
    options = [
        *(["-Xmx12g"] if large else ["-Xmx1500m", "-XX:TieredStopAtLevel=1"]),
        "-XX:ReservedCodeCacheSize=256m",  # which the line above shrinks, though each query is compiled
        "-Djdk.attach.allowAttachSelf=true",
        "-Duser.timezone=UTC",
    ]
    command = [prefix / "bin" / "java", *options, "-Dconfig=etc/config.properties", "-cp", f"{server}/lib/*"]
    with (folder / "trino.log").open("wb") as log:
        process = subprocess.Popen(
            [*command, "io.trino.server.TrinoServer"], cwd=folder, stdout=log, stderr=log, env=os.environ
        )
    try:
        headers = {
            "X-Trino-User": "test",
            "X-Trino-Catalog": "hive",
            "X-Trino-Schema": "logs",
            "X-Trino-Time-Zone": "UTC",
        }
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client:
            eventually(lambda: process.poll() is not None or _started(client), "Trino")
            assert process.poll() is None, (folder / "trino.log").read_text()[-3000:]
            _execute(client, "CREATE SCHEMA logs")
            engine = partial(_run, client, folder)
            engine.port = port
            yield engine
    finally:
        process.kill()
        process.wait()


def _started(client):
    try:
        answer = client.get("/v1/info")
    except httpx.TransportError:
        return False
    return answer.is_success and not answer.json()["starting"]


def _execute(client, sql):
    answer = client.post("/v1/statement", content=sql).raise_for_status().json()
    while "nextUri" in answer:
        answer = client.get(answer["nextUri"]).raise_for_status().json()
    if "error" in answer:
        raise ValueError(answer["error"]["message"])


def _run(client, folder, select, job, files):
    """This Trino has neither symlink tables nor UNLOAD, so files are copied in and a table is written."""
    name = f"t{uuid.uuid4().hex}"
    logs, result = folder / name, folder / "hive" / "logs" / f"{name}_out"
    logs.mkdir()
    known = []
    for number, (place, address, content) in enumerate(files):
        copy = logs / f"{number}{'.gz' * address.endswith('.gz')}"
        copy.write_bytes(content)
        known.append(f"('{copy.name}', '{address}', '{place}')")
    _execute(
        client,
        f"CREATE TABLE {name} (line varchar) WITH (format = 'TEXTFILE', external_location = 'file://{logs}')",
    )
    source = f"""(
        SELECT address AS "$path", '{job}' AS job, place, line
        FROM {name} JOIN (VALUES {", ".join(known)}) AS known (file, address, place)
        ON file = element_at(split("$path", '/'), -1))"""
    _execute(
        client,
        f"CREATE TABLE {name}_out WITH (format = 'PARQUET') AS\n{select.replace('log_lines', source)}",
    )
    return [path.read_bytes() for path in result.iterdir() if not path.name.startswith(".")]
