#!/usr/bin/env bash
# Both wheels do their main job outside the checkout: installed from a built file, and from a git URL.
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
megabytes=$(du -sm "$work/client" | cut -f1)
echo "The client with its dependencies takes $megabytes MB."
[ "$megabytes" -lt 15 ]
pip --python "$work/serve/bin/python" install --no-compile -c constraints.txt "$slim[serve]"
echo "With the extra serve, $(du -sm "$work/serve" | cut -f1) MB."
slim_job() { (cd "$(mktemp -d -p "$work")" && ../serve/bin/python "$checkout/tests/installed/slim_job.py" "$work/client/bin/python"); }
slim_job
for environment in client serve; do
  pip --python "$work/$environment/bin/python" install --no-deps --force-reinstall "git+file://$work/repository#subdirectory=slim"
done
slim_job

# The whole one takes its dependencies from .venv here. hosted.sh installs it with its own.
pip install --no-deps --target "$work/from-file" "$work"/banditflow-*.whl
pip install --no-deps --target "$work/from-git" "git+file://$work/repository"
for site in "$work/from-file" "$work/from-git"; do
  [[ $(PYTHONPATH=$site "$python" -c 'import banditflow; print(banditflow.__file__)') == "$site"/* ]]
done
PYTHONPATH="$work/from-git" "$python" -m banditflow demo --home "$work/demo" --windows 2 &
PYTHONPATH="$work/from-file" BANDITFLOW_DEMO=1 "$python" -m pytest tests/cli/test_cli.py -k demo_learns
wait $!
