#!/usr/bin/env bash
# Trials on a real Ray cluster of a head and two workers, in a network namespace that has loopback alone.
set -euo pipefail
command -v ip >/dev/null || flock .ci/run sh -c 'apt-get update -qq && apt-get install -y -qq iproute2' >/dev/null
.venv/bin/python -c 'import ray' 2>/dev/null || .venv/bin/pip install --quiet -c constraints.txt -e '.[ray]'
BANDITFLOW_RAY=1 unshare --net sh -c 'ip link set lo up && exec .venv/bin/pytest tests/backends/test_ray.py'
