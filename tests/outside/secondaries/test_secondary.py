"""PyMongo reads from a secondary. `read` says what is stored."""

import os
from datetime import UTC, datetime
from typing import Any

from pymongo import MongoClient


def test_cursor_session_and_stream_on_a_secondary() -> None:
    client: MongoClient[dict[str, Any]] = MongoClient(os.environ["SECONDARY_URI"], w=1)
    events = client.get_default_database().events
    with client, client.start_session() as session, events.watch(session=session) as changes:
        assert [
            event["_id"] for event in events.find({"n": 0}, sort=[("_id", -1)], batch_size=1)
        ] == [3, 2, 1, 0]
        events.insert_one({"_id": "python", "ts": datetime.now(UTC)}, session=session)
        assert events.count_documents({"_id": "python"}, session=session) == 1
        assert next(changes)["documentKey"] == {"_id": "python"}
