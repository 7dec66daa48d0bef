# Sourced by the scripts that run other people's software against the proxy.
# shellcheck shell=bash

# shellcheck source=deploy/servers.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../deploy/servers.sh"

cache=${XDG_CACHE_HOME:-$HOME/.cache}/mongoroll
export PYTHONDONTWRITEBYTECODE=1

build_proxy() {
    cargo build --quiet --manifest-path "$root/Cargo.toml" --bin mongoroll
}

# Puts a Python with requirements.txt installed first on PATH.
use_python() {
    local wanted=$root/tests/drivers/requirements.txt venv=$cache/python
    need python3 "Python 3.11 or later"
    if ! cmp -s "$wanted" "$venv/requirements.txt"; then
        python3 -m venv --clear "$venv"
        "$venv/bin/pip" install --quiet --requirement "$wanted"
        cp "$wanted" "$venv/"
    fi
    PATH=$venv/bin:$PATH
}

# install_node_modules DIRECTORY
install_node_modules() {
    need npm "Node.js 20.19 or later"
    if ! cmp -s "$1/package.json" "$1/node_modules/.installed"; then
        (cd "$1" && npm install --ignore-scripts --no-package-lock --no-audit --no-fund --loglevel error)
        cp "$1/package.json" "$1/node_modules/.installed"
    fi
}

# across_rolls COMMAND...: runs a scenario on new servers, with the proxy in $MONGODB_URI and
# mongod in $DIRECT_URI. A scenario during which nothing rolled has failed.
across_rolls() {
    need curl curl
    build_proxy
    start_mongod
    start_proxy "$root/tests/drivers/proxy.toml"
    MONGODB_URI=$proxy_uri DIRECT_URI=$mongod_uri "$@" ||
        fail "the scenario failed; the proxy's log ends with: $(tail "$scratch/proxy.log")"
    curl --silent --noproxy '*' "$metrics_url" |
        awk '/^mongoroll_rolls_total/ { rolls += $NF } END { exit rolls < 2 }' ||
        fail "the scenario did not cross a roll"
}
