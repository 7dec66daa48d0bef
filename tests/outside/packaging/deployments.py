"""How each file in deploy/ starts the proxy, as read by the tool that the file is for."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from api_server import api_server

DEPLOY = Path(__file__).parents[3] / "deploy"


@dataclass
class Launch:
    arguments: list[str]
    environment: dict[str, str]
    # The text of each file that the deployment puts in place, by its path.
    files: dict[str, str]
    probes: list[str] = field(default_factory=list)

    def port(self, key: str) -> int:
        config = tomllib.loads(self.files[self.environment["MONGOROLL_CONFIG"]])
        host, port = config[key].split(":")
        assert host == "0.0.0.0", f"`{key}` cannot be reached from outside the container"
        return int(port)


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def image() -> Launch:
    last_stage = (DEPLOY / "Dockerfile").read_text().rsplit("\nFROM ", 1)[1]
    said = dict(re.findall(r"^([A-Z]+) (.*)$", last_stage, re.MULTILINE))
    assert json.loads(said["ENTRYPOINT"]) == ["mongoroll"]
    assert int(said["USER"].split(":")[0]) > 0
    name, value = said["ENV"].split("=")
    return Launch(json.loads(said["CMD"]), {name: value}, {})


def compose(_scratch: Path) -> Launch:
    file = DEPLOY / "compose/compose.yaml"
    services = json.loads(output("docker-compose", "-f", file, "config", "--format=json"))[
        "services"
    ]
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        mounts = [volume for volume in service["volumes"] if volume["type"] == "bind"]
        assert all(Path(mount["source"]).is_file() for mount in mounts)
    proxy, launch = services["mongoroll"], image()
    assert Path(proxy["build"]["context"], proxy["build"]["dockerfile"]).samefile(
        DEPLOY / "Dockerfile"
    )
    launch.environment |= proxy["environment"]
    launch.files = {
        mount["target"]: Path(mount["source"]).read_text() for mount in proxy["volumes"]
    }
    assert [port["target"] for port in proxy["ports"]] == [
        launch.port("listen"),
        launch.port("metrics"),
    ]
    return launch


def kubernetes(scratch: Path) -> Launch:
    config_map, deployment = (DEPLOY / "kubernetes/sidecar.yaml").read_text().split("\n---\n")
    with api_server(scratch) as create:
        files = create("api/v1/namespaces/strict/configmaps", config_map)["data"]
        pod = create("apis/apps/v1/namespaces/strict/deployments", deployment)
        pod = pod["spec"]["template"]["spec"]
    sidecar, launch = pod["initContainers"][0], image()
    assert sidecar["restartPolicy"] == "Always"
    assert [variable["name"] for variable in sidecar["env"]] == ["MONGOROLL_UPSTREAM"]
    launch.arguments = sidecar["args"]
    directory = sidecar["volumeMounts"][0]["mountPath"]
    launch.files = {f"{directory}/{name}": text for name, text in files.items()}
    ports = {port["name"]: port["containerPort"] for port in sidecar["ports"]}
    for kind in ["startupProbe", "readinessProbe", "livenessProbe"]:
        assert ports[sidecar[kind]["httpGet"]["port"]] == launch.port("metrics")
        launch.probes.append(sidecar[kind]["httpGet"]["path"])
    return launch


def systemd(scratch: Path) -> Launch:
    text, unit = (DEPLOY / "systemd/mongoroll.service").read_text(), scratch / "mongoroll.service"
    program, *arguments = shlex.split(re.findall("^ExecStart=(.*)$", text, re.MULTILINE)[0])
    unit.write_text(text.replace(program, f"{os.environ['INSTALLED']}/package/bin/mongoroll"))
    # An unknown key is only a warning.
    verdict = subprocess.run(
        ["systemd-analyze", "verify", unit], capture_output=True, text=True, check=True
    )
    assert unit.name not in verdict.stderr, verdict.stderr
    output("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)
    config = (DEPLOY.parent / "proxy.toml").read_text()
    return Launch(arguments, {}, {"/etc/mongoroll/proxy.toml": config})
