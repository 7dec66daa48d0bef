# Sourced by .ci/run: puts on PATH, from conda-forge, each tool that this machine lacks.
# shellcheck shell=bash

# shellcheck source=.ci/provide.sh
source "$(dirname "${BASH_SOURCE[0]}")/provide.sh"

provide rust cargo clippy --version
provide rust cargo fmt --version
provide python python3 -c 'import ensurepip, tomllib'
provide nodejs npm --version
provide go go version
provide maven mvn --version
provide shellcheck shellcheck --version
provide curl curl --version
