"""A real Kubernetes API server on loopback, with no nodes."""

import json
import secrets
import socket
import ssl
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any

NAMESPACE = """
metadata:
  name: strict
  labels: {pod-security.kubernetes.io/warn: restricted}
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextmanager
def api_server(scratch: Path) -> Iterator[Callable[[str, str], dict[str, Any]]]:
    """Gives a function that creates an object from YAML, and fails on any warning."""
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), secrets.token_hex()
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key", "2048"], cwd=scratch, check=True)
    (scratch / "tokens.csv").write_text(f"{token},test,test\n")
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
        --initial-cluster=default={peers}"""
    server = f"""kube-apiserver --etcd-servers={store} --cert-dir=. --token-auth-file=tokens.csv
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
        --service-account-issuer=test --service-account-key-file=accounts.key
        --service-account-signing-key-file=accounts.key"""

    def create(path: str, yaml: str) -> dict[str, Any]:
        trust = ssl.create_default_context(cafile=scratch / "apiserver.crt")
        connection = HTTPSConnection("127.0.0.1", port, context=trust)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/yaml"}
        connection.request("POST", f"/{path}?fieldValidation=Strict", yaml, headers)
        response = connection.getresponse()
        body, warning = response.read(), response.getheader("Warning")
        assert response.status == 201 and not warning, warning or body
        return dict(json.loads(body))

    with ExitStack() as stack:
        log = stack.enter_context((scratch / "log").open("w"))
        for command in [etcd, server]:
            process = subprocess.Popen(command.split(), cwd=scratch, stdout=log, stderr=log)
            stack.callback(stack.enter_context(process).kill)
        deadline = time.monotonic() + 120
        while True:
            try:
                create("api/v1/namespaces", NAMESPACE)
                break
            except (OSError, AssertionError):
                assert time.monotonic() < deadline, (scratch / "log").read_text()[-2000:]
                time.sleep(1)
        yield create
