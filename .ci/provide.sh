# Sourced by scripts that need a tool: puts it on PATH, from conda-forge if this machine lacks it.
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
