#!/usr/bin/env bash
# Usage: lint.sh BUILD_DIR   checks all C++, CUDA and Python code
#        lint.sh --fix       formats it
set -euo pipefail
cd "$(dirname "$0")/.."

list() { git ls-files --cached --others --exclude-standard -- "$@"; }
mapfile -t cpp < <(list '*.cpp' '*.hpp' '*.cu' '*.c' '*.h')
mapfile -t python < <(list '*.py' '*.pyi')

tools=build/lint-tools
if ! cmp -s scripts/lint-requirements.txt $tools/requirements.txt; then
    python3 -m venv $tools
    $tools/bin/pip install --quiet --requirement scripts/lint-requirements.txt
    cp scripts/lint-requirements.txt $tools/requirements.txt
fi

if [[ $1 == --fix ]]; then
    clang-format-19 -i "${cpp[@]}"
    $tools/bin/ruff format "${python[@]}"
    exit
fi

clang-format-19 --dry-run --Werror "${cpp[@]}"
$tools/bin/ruff format --check "${python[@]}"
$tools/bin/ruff check "${python[@]}"
mapfile -t typed < <(list '*.py' '*.pyi' ':!tests')
$tools/bin/mypy "${typed[@]}"
python3 scripts/run_clang_tidy.py "$1" "${cpp[@]}"
