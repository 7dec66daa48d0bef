"""Each installed binary does the main job under one deployment's config and command line."""

import os
import signal
import subprocess
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import pytest
from deployments import Launch, compose, kubernetes, systemd
from pymongo import MongoClient

Client = MongoClient[dict[str, Any]]


def start(install: str, launch: Launch, scratch: Path) -> subprocess.Popen[str]:
    """Changes only where things are: files go under `scratch`, and addresses to loopback."""

    def moved(text: str) -> str:
        return f"{scratch}{text}" if text in launch.files else text

    for path, text in launch.files.items():
        Path(moved(path)).parent.mkdir(parents=True, exist_ok=True)
        Path(moved(path)).write_text(text)
    environment = {name: moved(value) for name, value in launch.environment.items()} | {
        "MONGOROLL_UPSTREAM": os.environ["DIRECT_URI"],
        "MONGOROLL_LISTEN": "127.0.0.1:0",
        "MONGOROLL_METRICS": "127.0.0.1:0",
    }
    command = [f"{os.environ['INSTALLED']}/{install}/bin/mongoroll", *map(moved, launch.arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, cwd="/", stdout=pipe, stderr=pipe, text=True)


def rolls(uri: str) -> None:
    with Client(uri) as client, Client(os.environ["DIRECT_URI"]) as direct:
        for days in [40, 20, 10, 0]:
            client.app.events.insert_one({"ts": datetime.now(UTC) - timedelta(days=days)})
        assert client.app.events.count_documents({}) == 3
        assert client.app.list_collection_names() == ["events"]
        assert len(direct.app.list_collection_names()) >= 4
        client.app.events.drop()


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("install", "deployment"), [("package", systemd), ("git", kubernetes), ("image", compose)]
)
def test_serves_reloads_and_stops(
    install: str, deployment: Callable[[Path], Launch], tmp_path: Path
) -> None:
    launch = deployment(tmp_path)
    with start(install, launch, tmp_path) as proxy:
        try:
            assert proxy.stdout and proxy.stderr
            greeting = [proxy.stdout.readline() for _ in range(2)]
            assert all(greeting), proxy.stderr.read()
            uri, page = (line.split()[-1] for line in greeting)
            for path in ["/", *launch.probes]:
                build_opener(ProxyHandler({})).open(page.rstrip("/") + path).close()
            rolls(uri)
            proxy.send_signal(signal.SIGHUP)
            assert "reloaded" in next(
                line for line in proxy.stderr if "reload" in line or "kept" in line
            )
            proxy.terminate()
            assert proxy.wait() == 0
        finally:
            proxy.kill()
