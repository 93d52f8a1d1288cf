#!/usr/bin/env bash
# The demo from a built wheel, outside the checkout. Its dependencies come from .venv.
set -euo pipefail
python="$PWD/.venv/bin/python"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" .
"$python" -m pip install --quiet --no-deps --target "$work/site" "$work"/banditflow-*.whl
cd "$work"
export PYTHONPATH="$work/site"
"$python" -m banditflow demo --json >demo.json
"$python" - <<'PYTHON'
import json, os
import banditflow
assert banditflow.__file__.startswith(os.environ["PYTHONPATH"]), banditflow.__file__
rewards = [window["reward"] for window in json.load(open("demo.json"))["windows"]]
assert rewards[0] < 0.2 and rewards[-1] >= 0.95, rewards
PYTHON
