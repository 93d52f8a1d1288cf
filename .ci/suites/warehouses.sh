#!/usr/bin/env bash
# Queries and output tables on PostgreSQL and MySQL, and the hosted warehouses' hooks and drivers on stand-ins.
# The network namespace has loopback alone, so that no driver can reach its vendor. trino.sh has Trino and Athena.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

debian=(postgresql libmariadb-dev pkg-config gcc iproute2) # mysqlclient has no wheel
dpkg --status "${debian[@]}" >/dev/null 2>&1 ||
  flock .ci/run sh -c "apt-get update -qq && apt-get install -y -qq ${debian[*]}" >/dev/null
micromamba create --yes --quiet --prefix "$work/mysql" --channel conda-forge mysql-server=9.6
bash .ci/drivers.sh "$work/venv"
BANDITFLOW_MYSQL="$work/mysql" unshare --net sh -c 'ip link set lo up && exec "$@"' - \
  "$work/venv/bin/python" -m pytest tests/warehouses/test_databases.py -k 'not trino'
