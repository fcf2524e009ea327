"""The commands' flags, and the keys of what they print with `--json`."""

import json
from pathlib import Path

import typer

from ranktrace._export.wire import encode_request
from ranktrace_cli.integrate.apply import Changed, Preview
from ranktrace_cli.integrate.verify import Verification
from ranktrace_cli.main import COMMANDS, application
from ranktrace_collector.segments.compaction import Compacted
from ranktrace_evaluation import QuerySample
from ranktrace_evaluation.datasets import Validation
from ranktrace_experiments import AnswerScores, Difficulty, Judging
from ranktrace_experiments.difficulty.model import Predictions
from ranktrace_replay import LiveExplanation
from tests.collector.samples import search
from tests.evaluation.commands import cli_json

_APP = """\
import ranktrace as rt

@rt.operator("retrieve")
def lane(query):
    return ["a", "b"]

def search(query):
    return lane(query)
"""
_RUN = (
    "evaluate promised_app.py:search --dataset data --name run",
    "explain run --query q",
    "diagnose run",
    "runs",
    "report run",
    "snapshot data",
    "replay run --without lane",
    "attribute run",
    "suggest run",
    "baseline run run.baseline",
    "compare run run --fail-on none",
    "init starter",
    "validate shop.yaml",
    "sweep shop.yaml",
    "tradeoffs shop",
    "import spans.otlp",
    "traces",
    "health",
    "sql values(1)",
    "export tables",
    "backup copy.duckdb",
    "prune --max-age 1d",
    "delete --doc none",
)
_TYPED = {
    "validate DATASET": Validation,
    "integrate plan": Preview,
    "integrate apply|revert": Changed,
    "integrate verify": Verification,
    "judge": Judging,
    "queries": QuerySample,
    "explain --live": LiveExplanation,
    "answers": AnswerScores,
    "difficulty train|report": Difficulty,
    "difficulty predict": Predictions,
    "compact": Compacted,
}
"""These print a dataclass, and most need too much to be run here."""
_UNPROMISED = {"demo"}


def flags():
    found = {}

    def add(name, command):
        for part, each in getattr(command, "commands", {}).items():
            add(f"{name} {part}", each)
        found[name] = members = []
        for at, parameter in enumerate(command.params, 1):
            default = parameter.default
            detail = "!" if parameter.required else "" if default is None or default is False else f"={default}"
            if parameter.param_type_name == "argument":
                members.append(f"{at}.argument{at}{detail}" if parameter.nargs == 1 else f"{at}.arguments{detail}")
            else:
                detail = detail or ("" if parameter.is_flag else "=VALUE" + "..." * parameter.multiple)
                members += [option + detail for option in (*parameter.opts, *parameter.secondary_opts)]

    for name in COMMANDS:
        add(f"ranktrace {name}", typer.main.get_command(application(name)))
    return found


def keys(shapes):
    """In an empty folder, where it leaves a store with a run named `run`."""
    Path("data").mkdir()
    Path("data/queries.jsonl").write_text(
        "\n".join(json.dumps({"id": id, "text": "socks", "relevant_doc_ids": ["a"]}) for id in ("q", "r", "s", "t"))
    )
    Path("data/corpus.jsonl").write_text('{"id": "a", "text": "socks"}\n{"id": "b", "text": "tents"}\n')
    Path("promised_app.py").write_text(_APP)
    Path("shop.yaml").write_text("dataset: data\nstages: {bm25: {type: bm25}}\npipelines: [[bm25]]\n")
    Path("spans.otlp").write_bytes(encode_request([search(1)], "shop"))
    found = {}
    for line in _RUN:
        words = line.split()
        result = cli_json(*words)
        found[f"{words[0]} --json"] = list(result)
        if words == ["runs"]:
            found["runs --json.runs"] = list(result["runs"][0])
    for name, kind in _TYPED.items():
        if (exported := shapes.type(found, f"{name} --json", kind)) != "object":
            found[f"{name} --json"] = [exported]
    with_json = {name.split()[1] for name, members in flags().items() if "--json" in members}
    missing = with_json - {name.split()[0] for name in found} - _UNPROMISED
    assert not missing, f"add these commands to _RUN or _TYPED in {__file__}: {missing}"
    return found
