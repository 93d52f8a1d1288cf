"""The slim wheel's main job, from its own environment: python slim_job.py CLIENT_ONLY_PYTHON"""

import json
import random
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import banditflow
from banditflow import LocalClient
from banditflow.demo.home import free_port

ASK = """
import sys, time
from banditflow import Client
with Client(sys.argv[1], timeout=60) as client:
    for _ in range(600):
        if not (decision := client.decide([1], baseline_action="b")).fallback:
            break
        time.sleep(0.2)
    client.reward(decision.event_id, 1)
print(decision.model_id)
"""
COMMAND = str(Path(sys.executable).with_name("banditflow"))


def run(*arguments):
    return json.loads(subprocess.check_output([COMMAND, *arguments, "offers.yaml", "--json"]))


def visits(client, count):
    """The share of right choices."""
    right = 0
    for _ in range(count):
        decision = client.decide([sign := random.choice([-1, 1])])
        client.reward(decision.event_id, paid := int(decision.action == ("a" if sign > 0 else "b")))
        right += paid
    return right / count


assert Path(banditflow.__file__).is_relative_to(sys.prefix) and not find_spec("airflow")
random.seed(0)
Path("offers.yaml").write_text(
    "{name: offers, store: store, actions: [a, b], schedule: '* * * * * */5', rewards: {wait: 2, grace: 0}}"
)
with LocalClient("offers.yaml") as client:
    visits(client, 500)
time.sleep(8)
assert run("join")["rows"] == 500
model = run("train")["model_id"]
assert run("evaluate")["verdict"] == "promote"
assert run("deploy")["live_model_id"] == run("status")["live_model_id"] == model
with LocalClient("offers.yaml") as client:
    assert visits(client, 200) > 0.9

with subprocess.Popen([COMMAND, "serve", ".", "--port", str(port := free_port())]) as server:
    try:
        answer = subprocess.check_output(
            [sys.argv[1], "-c", ASK, f"http://127.0.0.1:{port}/offers"], text=True
        )
    finally:
        server.terminate()
assert answer.strip() == model

for command, advice in (
    ([COMMAND, "up"], "the whole of banditflow"),
    ([COMMAND, "report", "offers.yaml"], "slim[report]"),
    ([Path(sys.argv[1]).with_name("banditflow"), "status", "offers.yaml"], "slim[serve]"),
):
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert error.startswith("Error: This needs") and advice in error, error
