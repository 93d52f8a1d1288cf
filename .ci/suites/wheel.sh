#!/usr/bin/env bash
# The demo from a built wheel, outside the checkout. Its dependencies come from .venv.
set -euo pipefail
python="$PWD/.venv/bin/python"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" .
"$python" -m pip install --quiet --no-deps --target "$work/site" "$work"/banditflow-*.whl
export PYTHONPATH="$work/site"
[[ $("$python" -c 'import banditflow; print(banditflow.__file__)') == "$work"/site/* ]]
BANDITFLOW_DEMO=1 "$python" -m pytest tests/cli/test_cli.py -k demo_learns
