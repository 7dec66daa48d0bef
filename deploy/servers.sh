# Sourced by scripts that need a throwaway mongod and proxy on loopback. Whatever is started here
# is stopped, and $scratch removed, when the script ends.
# shellcheck shell=bash disable=SC2034 # the variables are for the script that sources this one

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}
scratch=$(mktemp -d "${TMPDIR:-/tmp}/mongoroll.XXXXXX")

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# need PROGRAM WHAT: stops unless PROGRAM is on PATH.
need() {
    type -P "$1" >/dev/null || fail "$1 not found; install $2"
}

stop_servers() {
    local pid
    # The data is about to be deleted, so there is nothing for a clean shutdown to save.
    for pid in $(jobs -p); do
        kill -KILL "$pid" || true
    done
    wait
    rm -rf "$scratch"
}
trap 'stop_servers 2>/dev/null' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

# await_line PID FILE TEXT: waits for a process to write TEXT; fails if it ends or takes a minute.
await_line() {
    local deadline=$((SECONDS + 60))
    until grep -qs "$3" "$2"; do
        kill -0 "$1" 2>/dev/null && ((SECONDS < deadline)) || return 1
        sleep 0.1
    done
}

# Sends {replSetInitiate: 1, $db: "admin"} as one OP_MSG, which saves installing a shell for it.
initiate_replica_set() {
    local header='\x3e\0\0\0\1\0\0\0\0\0\0\0\xdd\7\0\0\0\0\0\0\0'
    # shellcheck disable=SC2016
    local body='\x29\0\0\0\x10replSetInitiate\0\1\0\0\0\2$db\0\6\0\0\0admin\0\0'
    # shellcheck disable=SC2059 # the escapes are the message
    { printf "$header$body" >&3 && head -c 4 <&3 >/dev/null; } 3<>"/dev/tcp/127.0.0.1/$mongod_port"
}

# Starts a one-member replica set; sets $mongod_port and $mongod_uri.
# TEST_COMMANDS=1 allows fail points.
start_mongod() {
    local mongod pid log=$scratch/mongod.log
    mongod=$("$root/deploy/find-tool" mongod)
    mkdir "$scratch/data"
    # A replica set member must know its port beforehand, so try some until one is free.
    while :; do
        mongod_port=$((10000 + RANDOM % 10000))
        rm -f "$log"
        "$mongod" --dbpath "$scratch/data" --bind_ip 127.0.0.1 --port "$mongod_port" --nounixsocket \
            --replSet rs0 --oplogSize 256 --wiredTigerCacheSizeGB 0.5 \
            --setParameter "enableTestCommands=${TEST_COMMANDS:-0}" >"$log" 2>&1 &
        pid=$!
        await_line "$pid" "$log" 'Waiting for connections' && break
        grep -q 'Address already in use' "$log" || fail "mongod did not start: $(tail "$log")"
    done
    initiate_replica_set
    await_line "$pid" "$log" 'database writes are now permitted' ||
        fail "mongod did not become primary: $(tail "$log")"
    mongod_uri="mongodb://127.0.0.1:$mongod_port/?replicaSet=rs0"
}

# start_proxy CONFIG: serves that mongod; sets $proxy_uri, $proxy_port and $metrics_url.
start_proxy() {
    MONGOROLL_UPSTREAM=$mongod_uri MONGOROLL_LISTEN=127.0.0.1:0 MONGOROLL_METRICS=127.0.0.1:0 \
        "$target/debug/mongoroll" serve --config "$1" >"$scratch/proxy.out" 2>"$scratch/proxy.log" &
    await_line $! "$scratch/proxy.out" '^Metrics at ' ||
        fail "the proxy did not start: $(tail "$scratch/proxy.log")"
    proxy_uri=$(sed -n 's/^Connect with //p' "$scratch/proxy.out")
    proxy_port=$(sed -E 's|^mongodb://[^:]*:([0-9]+).*|\1|' <<<"$proxy_uri")
    metrics_url=$(sed -n 's/^Metrics at //p' "$scratch/proxy.out")
}
