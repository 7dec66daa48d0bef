"""A real Prometheus, with the compose file's config, scrapes two proxies under load."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest
from pymongo import MongoClient

DEPLOY = Path(__file__).parents[3] / "deploy"
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
PROXIES = [os.environ["METRICS_URL"], os.environ["OTHER_METRICS_URL"]]
# These have no series until there is an archive, a write around the proxy, or another obstacle.
MAY_BE_EMPTY = re.compile("mongoroll_(archive_|stray_|obstacle)")

Api = Callable[..., Any]


def get(url: str) -> bytes:
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return bytes(response.read())


def eventually(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.2)


def work(stop: threading.Event) -> None:
    with MongoClient[dict[str, Any]](os.environ["MONGODB_URI"]) as client:
        events = client.load.events
        while not stop.wait(0.01):
            made = events.insert_one({"ts": datetime.now(UTC)})
            events.find_one({"_id": made.inserted_id})
            events.update_one({}, {"$currentDate": {"ts": True}})
            client.load.command("ping")


@pytest.fixture(scope="module")
def api(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Api]:
    home = tmp_path_factory.mktemp("prometheus")
    targets = json.dumps([urlsplit(url).netloc for url in PROXIES])
    config = (DEPLOY / "compose/prometheus.yml").read_text()
    assert '["mongoroll:9218"]' in config
    config = config.replace('["mongoroll:9218"]', targets).replace("15s", "1s")
    (home / "prometheus.yml").write_text(config)
    shutil.copy(DEPLOY / "monitoring/alerts.yml", home)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    log, stop = home / "log", threading.Event()
    load = threading.Thread(target=work, args=[stop])
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command.append(f"--web.listen-address={address}")

    def ask(path: str, **parameters: str) -> Any:  # noqa: ANN401
        return json.loads(get(f"http://{address}/api/v1/{path}?{urlencode(parameters)}"))["data"]

    with log.open("w") as output, subprocess.Popen(command, cwd=home, stderr=output) as server:
        try:
            load.start()
            eventually("Prometheus is up", lambda: "Server is ready" in log.read_text())
            dropped = "increase(mongoroll_periods_dropped_total[1m]) > 0"
            eventually("it has seen a drop", lambda: ask("query", query=dropped)["result"])
            yield ask
        finally:
            server.kill()
            stop.set()
            load.join()


@pytest.mark.parametrize("query", QUERIES)
def test_dashboard_query_gives_numbers(api: Api, query: str) -> None:
    query = re.sub(r"\$(job|instance|namespace)\b", ".*", query).replace("$__rate_interval", "1m")

    def has_numbers() -> bool:
        return any(series["value"][1] != "NaN" for series in api("query", query=query)["result"])

    eventually(query, lambda: has_numbers() or MAY_BE_EMPTY.search(query))


def test_dashboard_variables_have_values(api: Api) -> None:
    for variable in DASHBOARD["templating"]["list"][1:]:
        query = variable["query"].removeprefix("label_values(").removesuffix(")")
        selector, label = query.replace("$job", "mongoroll").rsplit(", ", 1)
        assert api(f"label/{label}/values", **{"match[]": selector}), query


def test_healthy_proxies_raise_no_alert(api: Api) -> None:
    def rules() -> list[Any]:
        return [rule for group in api("rules")["groups"] for rule in group["rules"]]

    eventually("all rules have run", lambda: {rule["health"] for rule in rules()} == {"ok"})
    assert [rule["name"] for rule in rules() if rule["state"] == "firing"] == []
    assert [target["health"] for target in api("targets")["activeTargets"]] == ["up", "up"]


@pytest.mark.usefixtures("api")
@pytest.mark.parametrize("url", PROXIES)
def test_metrics_follow_the_conventions(url: str) -> None:
    subprocess.run(["promtool", "check", "metrics"], input=get(url), check=True)
