#!/usr/bin/env bash
# Both wheels do their main job outside the checkout: installed from a built file, and from a git URL.
# The whole one is installed as MWAA and Composer do it: under Airflow's own constraints file, on Python 3.12.
set -euo pipefail
checkout=$PWD
python="$checkout/.venv/bin/python"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
pip() { "$python" -m pip --quiet --disable-pip-version-check "$@"; }

git init --quiet "$work/repository"
cp -r .gitignore README.md pyproject.toml plugins slim "$work/repository"
git -C "$work/repository" add .
git -C "$work/repository" -c user.name=CI -c user.email=ci@example.invalid commit --quiet -m "The tree under test"
pip wheel --no-deps --wheel-dir "$work" . ./slim

"$python" -m venv --without-pip "$work/client"
"$python" -m venv --without-pip "$work/serve"
slim=$(echo "$work"/banditflow_slim-*.whl)
pip --python "$work/client/bin/python" install -c constraints.txt "$slim"
kilobytes=$(du -s --block-size=1000 "$work/client" | cut -f1)
echo "The client with its dependencies takes $kilobytes kB."
[ "$kilobytes" -lt 15000 ]
pip --python "$work/serve/bin/python" install --no-compile -c constraints.txt "$slim[serve]"
echo "With the extra serve, $(du -sm "$work/serve" | cut -f1) MB."
slim_job() { (cd "$(mktemp -d -p "$work")" && ../serve/bin/python "$checkout/tests/installed/slim_job.py" "$work/client/bin/python"); }
slim_job
"$work/serve/bin/banditflow" validate include/experiments
for environment in client serve; do
  pip --python "$work/$environment/bin/python" install --no-deps --force-reinstall "git+file://$work/repository#subdirectory=slim"
done
slim_job

version=3.3.1
official="${BANDITFLOW_REFERENCE:?}/airflow-$version-constraints.txt"
micromamba create --yes --quiet --prefix "$work/hosted" --channel conda-forge python=3.12 pip
python="$work/hosted/bin/python"
install() { pip install --no-compile --root-user-action ignore "$@"; }
demo() { (cd "$(mktemp -d -p "$work")" && ../hosted/bin/banditflow demo --windows 2); }

install -c "$official" "apache-airflow==$version" "banditflow @ git+file://$work/repository"
pip check
demo

wheel=$(echo "$work"/banditflow-*.whl)
pip uninstall --yes --root-user-action ignore banditflow
install -c "$official" "apache-airflow==$version" "$wheel[postgres]"
pip check
install --dry-run -c "$official" "$wheel[ray]"
[[ $("$python" -c 'import banditflow; print(banditflow.__file__)') == "$work/hosted"/* ]]

install -c "$official" hypothesis 'moto[server]' pytest pytest-xdist
# The fake Athena translates with sqlglot, and the official version writes SQL that DuckDB refuses.
install --no-deps -c constraints.txt sqlglot
BANDITFLOW_DEMO=1 BANDITFLOW_AWS_LIVE=1 "$python" -m pytest -n 2 -k 'not live_triggerer' \
  tests/cli/test_cli.py::test_the_demo_learns_through_the_real_dag tests/backends/aws/test_dag.py \
  tests/airflow/test_dag.py tests/promises/test_stored.py tests/jobs/test_join.py tests/demo/test_up.py
