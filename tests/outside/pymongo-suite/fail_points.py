"""A pytest plugin that aims `failCommand` at the suite's own connections.

The suite takes itself for the server's only client: "fail the next find" would as soon strike the
proxy reading its catalog, and the test would see no failure. So every client gets an application
name, and every fail point that names no application gets that one. Commands that the proxy sends
on a client's connection are still struck. The direct run is treated alike.
"""

import functools
from collections.abc import Mapping
from typing import Any

import pytest
from pymongo import MongoClient
from pymongo.database import Database

APP_NAME = "pymongo-suite"

make_client = MongoClient.__init__
run_command = Database.command


def make_named_client(self: MongoClient[Any], *arguments: object, **options: object) -> None:
    if "appname" not in repr((arguments, options)).lower():
        options["appname"] = APP_NAME
    make_client(self, *arguments, **options)  # type: ignore[arg-type]


def aimed(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    data = fields.get("data")
    if isinstance(data, Mapping) and "failCommands" in data:
        return {**fields, "data": {"appName": APP_NAME, **data}}
    return fields


@functools.wraps(run_command)
def run_aimed_command(
    self: Database[Any], command: str | Mapping[str, Any], *arguments: object, **options: object
) -> object:
    if isinstance(command, Mapping):
        command = aimed(command)
    return run_command(self, command, *arguments, **aimed(options))  # type: ignore[call-overload]


def pytest_configure() -> None:
    patch = pytest.MonkeyPatch()
    patch.setattr(MongoClient, "__init__", make_named_client)
    patch.setattr(Database, "command", run_aimed_command)
