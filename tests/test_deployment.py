"""The deployment files, as far as they can be checked with no container engine."""

import json
import re
import shlex
import tomllib

import typer
import yaml

from ranktrace_cli.main import application
from tests.support import ROOT

DEPLOY = ROOT / "deploy"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def parsed(name, *arguments):
    return typer.main.get_command(application(name)).make_context(name, list(arguments)).params


def test_every_container_s_command_is_one_of_ours_and_on_the_one_store():
    ours = [parsed(*shlex.split(each["command"])) for each in SERVICES.values() if "build" in each]
    assert len(ours) == 4
    assert len({each["db"] if isinstance(each["db"], str) else each["db"][0] for each in ours}) == 1
    assert parsed(*json.loads(re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1]))["port"] == 4318


def test_the_image_gets_every_package_and_extras_that_exist():
    sent = set(re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.M))
    assert {path.split("/")[0] for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]} <= sent
    extras = re.search(r"/source\[(.*?)\]", (DEPLOY / "Dockerfile").read_text())[1].split(",")
    assert set(extras) <= PROJECT["project"]["optional-dependencies"].keys()


def test_the_balancer_knows_every_collector():
    upstream = re.findall(r"server ([\w-]+):4318;", (DEPLOY / "nginx.conf").read_text())
    assert upstream == [name for name in SERVICES if name.startswith("collector")]
