# Sourced by the other scripts. `prepare NAME PIP_ARGUMENTS...` makes .venv if it is missing,
# installs into it once for each state of pyproject.toml, and puts it on PATH.
root=$(cd "$(dirname "$0")/.." && pwd)
# Modules are compiled when they are first imported, as most of the frameworks' never are.
unset PYTHONDONTWRITEBYTECODE
light_extras=grpc,image,onnx,otel
# Tests spend much of their time waiting on servers, so three at once suit two cores.
pytest_options='--numprocesses=3 --dist=loadfile --no-loadscope-reorder --ignore=tests/scripts'

find_python() {
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Tensorgate needs Python 3.11 or newer; put it on PATH, or name it in PYTHON." >&2
    return 1
}

prepare() {
    stamp=$root/.venv/installed-$1
    shift
    if [ ! -x "$root/.venv/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv "$root/.venv"
    fi
    PATH=$root/.venv/bin:$PATH
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing into $root/.venv ..." >&2
        (
            cd "$root"
            python -m pip install --quiet 'pip>=25.1' # for dependency groups
            python -m pip install --quiet --no-compile "$@"
        )
        cp "$root/pyproject.toml" "$stamp"
    fi
}
