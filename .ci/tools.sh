# Sourced by .ci/run: puts on PATH, from conda-forge, each tool that this machine lacks.
# shellcheck shell=bash

# provide PACKAGE COMMAND...: installs PACKAGE unless COMMAND works.
provide() {
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/mongoroll/ci-$1 installer
    "${@:2}" &>/dev/null && return
    PATH=$prefix/bin:$PATH
    "${@:2}" &>/dev/null && return
    if ! installer=$(type -P micromamba || type -P mamba || type -P conda); then
        echo "\`${*:2}\` fails; install $1, or micromamba to have it fetched from conda-forge" >&2
        exit 1
    fi
    rm -rf "$prefix"
    "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$1"
    hash -r
}

provide rust cargo clippy --version
provide rust cargo fmt --version
provide python python3 -c 'import ensurepip, tomllib'
provide nodejs npm --version
provide go go version
provide maven mvn --version
provide shellcheck shellcheck --version
provide curl curl --version
