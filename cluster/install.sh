#!/usr/bin/env bash
# Gives a node its own Python and Metatrail, in ~/metatrail-venv. It needs neither root nor apt,
# which is locked for minutes after a first boot.
set -euo pipefail
cd "$(dirname "$0")/.."

# Ray admits only workers whose Python is the head's to the last digit, however late they start.
PYTHON=3.14.11
UV=0.14.0

uv=~/metatrail-uv/$UV/uv
venv=~/metatrail-venv
if [ ! -x "$uv" ]; then
  curl -LsSf --retry 5 "https://astral.sh/uv/$UV/install.sh" | UV_UNMANAGED_INSTALL="${uv%/*}" sh
fi
if [ "$("$venv/bin/python" --version 2>&1)" != "Python $PYTHON" ]; then
  "$uv" venv --clear --seed --python "$PYTHON" "$venv"
fi
"$uv" pip install --quiet --python "$venv" --compile-bytecode --constraint constraints.txt \
  --editable '.[backbone]' 'ray[default]' boto3
