"""`banditflow up`, as a user runs it."""

import json
import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from banditflow.demo.home import free_port

pytestmark = pytest.mark.skipif("BANDITFLOW_LIVE" not in os.environ, reason="needs .ci/suites/live.sh")


def test_up_serves_on_loopback_and_ctrl_c_leaves_nothing_behind(tmp_path):
    command = [
        sys.executable,
        "-m",
        "banditflow",
        "up",
        "--home",
        tmp_path,
        "--port",
        str(free_port()),
        "--json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as up:
        try:
            addresses = json.loads(up.stdout.readline())
            assert httpx.get(f"{addresses['server']}/model", trust_env=False).json()["revision"] == 0
            assert httpx.get(addresses["airflow"], trust_env=False).is_success
            children = psutil.Process(up.pid).children(recursive=True)
            listening = [
                each for each in psutil.net_connections() if each.pid in {child.pid for child in children}
            ]
            assert {each.laddr.ip for each in listening if each.status == "LISTEN"} == {"127.0.0.1"}
        finally:
            up.send_signal(signal.SIGINT)
    assert up.returncode == 0
    assert not psutil.wait_procs(children, timeout=10)[1]
