"""PyMongo talks to the proxy with each wire compressor."""

import os
from datetime import UTC, datetime

import pytest
from pymongo import MongoClient


@pytest.mark.parametrize("compressor", ["zlib", "snappy", "zstd"])
def test_compressor_is_agreed_and_carries_documents_both_ways(compressor: str) -> None:
    uri = os.environ["MONGODB_URI"]
    with MongoClient[dict[str, object]](uri, compressors=compressor) as client:
        hello = client.admin.command("hello", compression=[compressor])
        assert hello["compression"] == [compressor]
        events, text = client[compressor].events, "the same again " * 100_000
        events.insert_one({"ts": datetime.now(UTC), "text": text})
        assert [event["text"] for event in events.find()] == [text]
