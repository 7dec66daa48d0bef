"""A pytest plugin that keeps PyMongo's suite to the server under test and records the outcomes."""

import json
import os
import socket
import sys
import urllib.request
from pathlib import Path
from typing import Any

import pytest
from pymongo import MongoClient

SERVER = (os.environ["DB_IP"], int(os.environ["DB_PORT"]))
METRICS_URL = os.environ.get("METRICS_URL")

LEFT_OUT = (
    # These dial made-up hosts or a key service.
    "test_gridfs_lazy_connect",
    "test_grid_in_lazy_connect",
    "test_server_selection_timeout_not_retried",
    "ClientSideEncryption",
    # These wait half a minute for a secondary, and there is none.
    "test_run_command_fails_with_explicit_secondary_read_preference",
    "test_run_command_fails_with_secondary_read_preference_from_transaction_options",
    "TestUnifiedReadPref::test_secondary_readPreference",
)

outcomes: dict[str, dict[str, str]] = {}
confined = True


def refuse_other_hosts(event: str, arguments: tuple[Any, ...]) -> None:
    if not confined:
        return
    if event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0] != SERVER[0]:
        raise socket.gaierror(f"{arguments[0]} is not the server under test")
    if event == "socket.connect" and arguments[1] != SERVER:
        raise ConnectionRefusedError(f"{arguments[1]} is not the server under test")


def pytest_configure() -> None:
    sys.addaudithook(refuse_other_hosts)
    # A few tests make a client with no address.
    MongoClient.HOST, MongoClient.PORT = SERVER


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if not any(name in item.nodeid for name in LEFT_OUT)]


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Keeps the first failure of a test's setup, body, subtests and teardown."""
    name = report.nodeid.removeprefix("test/")
    if outcomes.get(name, {}).get("outcome") == "failed":
        return
    if report.when == "call" or not report.passed:
        errors = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
        error = errors[-1][1:].strip() if errors else ""
        outcomes[name] = {"outcome": report.outcome, "error": error}


def count_rolls(url: str) -> int:
    with urllib.request.urlopen(url, timeout=10) as reply:
        lines = reply.read().decode().splitlines()
    return sum(int(line.split()[-1]) for line in lines if line.startswith("mongoroll_rolls_total"))


def pytest_sessionfinish(exitstatus: int) -> None:
    global confined
    confined = False
    if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        result = {"tests": outcomes, "rolls": count_rolls(METRICS_URL) if METRICS_URL else 0}
        Path(os.environ["RESULT_FILE"]).write_text(json.dumps(result, indent=1))
