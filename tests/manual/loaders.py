"""What reads each `yaml KIND` and `json KIND` block. Each is given the block as a file."""

import json
from pathlib import Path

import yaml

from ranktrace_cli.integrate import plan_file
from ranktrace_evaluation.datasets import validate_dataset
from ranktrace_evaluation.gate.policy import load_policy
from ranktrace_experiments.sweeps.config import read_config, stage_from
from ranktrace_experiments.sweeps.plan import expand
from tests.manual.pages import Step
from tests.manual.parsing import check_command, parse


def dataset(file):
    found = validate_dataset(file)
    assert found.queries and not found.problems


def sweep(file):
    assert expand(read_config(file, file.name), file.name)


def stages(file):
    for name, fields in yaml.safe_load(file.read_bytes()).items():
        stage_from(fields, name)


def workflow(file):
    jobs = yaml.safe_load(file.read_bytes())["jobs"].values()
    lines = [step["run"] for job in jobs for step in job["steps"] if "run" in step]
    assert lines
    for line in lines:
        check_command(Step(line, []).words({})[1])


def mcp(file):
    server = json.loads(file.read_bytes())["mcpServers"]["ranktrace"]
    assert Path(server["command"]).name == "ranktrace"
    parse(server["args"])


LOADERS = {
    "dataset": dataset,
    "mcp": mcp,
    "plan": plan_file.read,
    "policy": load_policy,
    "stages": stages,
    "sweep": sweep,
    "workflow": workflow,
}
