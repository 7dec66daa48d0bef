"""compare.py DIRECT PROXIED FILE...: what passes directly must pass through the proxy."""

import json
import sys
import tomllib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

HERE = Path(__file__).parent
LEAST_SHARE = 0.98


@dataclass
class Run:
    passed: set[str] = field(default_factory=set)
    errors: dict[str, str] = field(default_factory=dict)
    rolls: int = 0


def read_run(directory: Path, files: list[str]) -> Run:
    run = Run()
    for file in files:
        path = directory / f"{file}.json"
        if not path.exists():
            sys.exit(f"{file} did not run to its end; see {path.with_suffix('.log')}")
        result = json.loads(path.read_text())
        run.rolls += result["rolls"]
        for name, test in result["tests"].items():
            if test["outcome"] == "passed":
                run.passed.add(name)
            else:
                run.errors[name] = test["error"] or test["outcome"]
    return run


def read_exceptions() -> list[str]:
    exceptions = tomllib.loads((HERE / "exceptions.toml").read_text()).get("exception", [])
    if not all(exception.get("reason") for exception in exceptions):
        sys.exit("every exception in exceptions.toml needs a reason")
    return [pattern for exception in exceptions for pattern in exception["tests"]]


def is_whole_suite(files: list[str]) -> bool:
    lines = (HERE / "files.txt").read_text().splitlines()
    return {line for line in lines if not line.startswith("#")} <= set(files)


def main() -> None:
    files = sys.argv[3:]
    direct, proxied = (read_run(Path(directory), files) for directory in sys.argv[1:3])
    if not direct.passed:
        sys.exit(f"no test passed directly; see the logs in {sys.argv[1]}")
    patterns = read_exceptions()
    lost = direct.passed - proxied.passed
    unexplained = sorted(n for n in lost if not any(fnmatchcase(n, p) for p in patterns))
    share = 1 - len(lost) / len(direct.passed)

    for name in unexplained:
        print(f"FAILED {name}\n    {proxied.errors.get(name, 'not run')[:300]}")
    print(
        f"Of {len(direct.passed)} tests that pass directly, {len(direct.passed) - len(lost)} "
        f"({share:.1%}) pass through the proxy, over {proxied.rolls} rolls. "
        f"{len(lost) - len(unexplained)} are listed exceptions and {len(unexplained)} are not."
    )
    if is_whole_suite(files):
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in lost):
                print(f"This exception was not needed: {pattern}")
        if share < LEAST_SHARE:
            sys.exit(f"at least {LEAST_SHARE:.0%} must pass")
        if not proxied.rolls:
            sys.exit("no collection rolled, so the run shows nothing about periods")
    if unexplained:
        sys.exit(f"the logs are in {sys.argv[2]}")


if __name__ == "__main__":
    main()
