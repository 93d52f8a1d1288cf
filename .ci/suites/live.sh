#!/usr/bin/env bash
# Runs, triggers and backfills on a live Airflow, and `banditflow up --database`, on Debian's PostgreSQL.
set -euo pipefail
servers='/usr/lib/postgresql/*/bin/postgres'
compgen -G "$servers" >/dev/null || flock .ci/run sh -c 'apt-get update -qq && apt-get install -y -qq postgresql' >/dev/null

.venv/bin/python -m tests.postgres \
  .venv/bin/pytest tests/live/test_live.py tests/live/test_up.py tests/live/test_shards.py "$@"
