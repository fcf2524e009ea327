"""What a server and a store offer: HTTP routes, Prometheus metrics, MCP tools, SQL views and Arrow tables."""

import asyncio
import re
from pathlib import Path

import httpx

from ranktrace_cli.commands.mcp import build
from ranktrace_cli.mcp_tools import Tools
from ranktrace_cli.project import Project
from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access
from ranktrace_dashboard.app import mount
from ranktrace_evaluation import list_runs, report
from ranktrace_evaluation.findings.gauges import recent_shares
from tests.evaluation.commands import cli_json

_PRIVATE = ("/store/v1/", "/static", "/find", "/traces/{trace}/candidate")


def _routes(holder):
    for route in holder.routes:
        if included := getattr(route, "original_router", None):
            yield from _routes(included)
        elif not route.path.startswith(_PRIVATE):
            yield route


def _inputs(schema):
    return [_input(name, each, name in schema.get("required", ())) for name, each in schema["properties"].items()]


def _input(name, schema, required):
    return name + ("!" if required else "" if schema.get("default") is None else f"={schema['default']!r}")


def http(shapes):
    apps, found = [], {}
    added = {"mount": lambda app: (mount(app), apps.append(app)), "diagnose": lambda store: recent_shares(store, 1)}
    with serving("served.duckdb", Access(), port=0, **added) as running:
        exposition = httpx.get(f"{running.url}/metrics", trust_env=False).text
    document = apps[0].openapi()
    for route in _routes(apps[0]):
        for method in route.methods:
            found[name := f"{method} {route.path}"] = members = []
            if operation := document["paths"].get(route.path, {}).get(method.lower()):
                members += [_input(p["name"], p["schema"], p["required"]) for p in operation.get("parameters", ())]
                if body := operation.get("requestBody"):
                    schema = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                    found[f"{name} body"] = _inputs(document["components"]["schemas"][schema])
                members.append(f"return<{shapes.type(found, f'{name} result', route.response_model)}>")
    found["GET /metrics"] = [f"{name}<{kind}>" for name, kind in re.findall(r"# TYPE (\S+) (\S+)", exposition)]
    return found


def tools():
    server = build(Tools(Project.at(Path.cwd()), "unused.duckdb"))
    return {tool.name: _inputs({"properties": {}} | tool.input_schema) for tool in asyncio.run(server.list_tools())}


def tables():
    found = report("run", metrics=["ndcg@10"])
    arrow = {f"Report.{name}": getattr(found, name) for name in ("queries", "operators", "misses", "rankings")}
    arrow["list_runs()"] = list_runs(metrics=["ndcg@10"])
    columns = {name: [f"{each.name}<{each.type}>" for each in table.schema] for name, table in arrow.items()}
    for view in cli_json("export", "views")["rows"]:
        described = cli_json("sql", f"SELECT column_name, column_type FROM (DESCRIBE {view})")["rows"]
        columns[f"SQL view {view}"] = [f"{name}<{kind}>" for name, kind in described]
    return columns
