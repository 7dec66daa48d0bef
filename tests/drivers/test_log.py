"""PyMongo and mongoimport load a log through the proxy. `run` provides the servers and the log."""

import json
import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pytest
from pymongo import MongoClient
from pymongo.collection import Collection
from pymongo.errors import DuplicateKeyError

Entry = dict[str, Any]

RETENTION = timedelta(seconds=20)
CLOCK_TOLERANCE = timedelta(milliseconds=100)

proxy: MongoClient[Entry] = MongoClient(os.environ["MONGODB_URI"], tz_aware=True)
direct: MongoClient[Entry] = MongoClient(os.environ["DIRECT_URI"])


def parse(number: int, line: str) -> Entry:
    entry = json.loads(line)
    written = datetime.fromisoformat(entry["t"]["$date"])
    return {"_id": number, "t": written, "c": entry["c"], "msg": entry["msg"]}


LINES = Path(os.environ["LOG_FILE"]).read_text().splitlines()
LOG = [parse(number, line) for number, line in enumerate(LINES)]


def periods(collection: Collection[Entry]) -> list[str]:
    """The periods that hold documents, oldest first."""
    database = direct[collection.database.name]
    names = database.list_collection_names(filter={"name": {"$regex": f"^{collection.name}_p"}})
    return sorted(name for name in names if database[name].find_one())


def load(name: str) -> Collection[Entry]:
    collection = proxy.python[name]
    collection.create_index("t")
    collection.insert_many(LOG)
    assert len(periods(collection)) >= 3
    return collection


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited a minute in vain"
        time.sleep(0.1)


def test_entries_vanish_on_time_and_their_periods_are_dropped() -> None:
    fading = load("fading_log")
    closed = set(periods(fading)[:-1])
    counts = set()

    def live_at(moment: datetime) -> int:
        return sum(entry["t"] + RETENTION > moment for entry in LOG)

    def all_expired() -> bool:
        most = live_at(datetime.now(UTC) - CLOCK_TOLERANCE)
        count = fading.count_documents({})
        assert live_at(datetime.now(UTC) + CLOCK_TOLERANCE) <= count <= most
        counts.add(count)
        return count == 0

    wait_until(all_expired)
    assert len(counts) >= 3
    wait_until(lambda: closed.isdisjoint(direct.python.list_collection_names()))


@pytest.fixture(scope="module")
def kept() -> Collection[Entry]:
    return load("kept_log")


def test_log_reads_back_in_the_order_it_was_written(kept: Collection[Entry]) -> None:
    assert list(kept.find(batch_size=50)) == LOG


def test_time_range_spans_periods(kept: Collection[Entry]) -> None:
    start, end = LOG[0]["t"], LOG[-1]["t"]
    found = kept.find({"t": {"$gt": start, "$lt": end}}).sort("_id")
    assert list(found) == [entry for entry in LOG if start < entry["t"] < end]


def test_latest_entries_come_first(kept: Collection[Entry]) -> None:
    latest = sorted(LOG, key=lambda entry: (entry["t"], entry["_id"]), reverse=True)
    assert list(kept.find().sort([("t", -1), ("_id", -1)]).limit(50)) == latest[:50]


def test_page_sorted_by_another_field_merges_periods(kept: Collection[Entry]) -> None:
    ordered = sorted(LOG, key=lambda entry: (entry["c"], entry["_id"]))
    page = kept.find(batch_size=7).sort(["c", "_id"]).skip(20).limit(100)
    assert list(page) == ordered[20:120]


def test_counts_add_up_over_periods(kept: Collection[Entry]) -> None:
    components = Counter(entry["c"] for entry in LOG)
    groups = kept.aggregate([{"$group": {"_id": "$c", "n": {"$sum": 1}}}])
    assert {group["_id"]: group["n"] for group in groups} == components
    assert kept.count_documents({"c": "NETWORK"}) == components["NETWORK"]


def test_id_in_a_closed_period_stays_taken(kept: Collection[Entry]) -> None:
    with pytest.raises(DuplicateKeyError):
        kept.insert_one({"_id": 0, "t": datetime.now(UTC)})


def test_periods_are_not_listed(kept: Collection[Entry]) -> None:
    assert kept.database.list_collection_names(filter={"name": {"$regex": "^kept"}}) == [kept.name]


def test_mongoimport_loads_the_file_as_it_is() -> None:
    imported = proxy.imported.kept_log
    arguments = ["--uri", os.environ["MONGODB_URI"], "--db=imported", "--collection=kept_log"]
    file = ["--maintainInsertionOrder", "--file", os.environ["LOG_FILE"]]
    subprocess.run([os.environ["MONGOIMPORT"], *arguments, *file], check=True, timeout=60)
    assert [(e["t"], e["msg"]) for e in imported.find()] == [(e["t"], e["msg"]) for e in LOG]
    assert len(periods(imported)) >= 3
