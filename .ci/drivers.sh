#!/usr/bin/env bash
# Make a venv that has what .venv has, and the databases' drivers: drivers.sh FOLDER [PATTERN of their names]
set -euo pipefail
python=${PYTHON:-.venv/bin/python}
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

"$python" -m venv --without-pip "$1"
grep -E "${2:-.}" tests/warehouses/requirements.txt >"$1/requirements.txt"
"$python" -m pip --python "$1/bin/python" install --quiet --no-deps --no-compile -c constraints.txt -r "$1/requirements.txt"
# Last, or mysqlclient would be built with the setuptools of .venv.
echo "import site; site.addsitedir('$("$python" -c "$packages")')" >"$("$1/bin/python" -c "$packages")/project.pth"
