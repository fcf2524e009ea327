import json
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

import ranktrace_experiments
from ranktrace_evaluation import InputError
from ranktrace_experiments.stages import BY_TYPE
from ranktrace_experiments.sweeps.plan import plan
from tests.evaluation.commands import cli, cli_json
from tests.experiments.orchard import config, mine, orchard  # noqa: F401
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("orchard")
STAGES = {
    "a": {"type": "bm25"},
    "b": {"type": "bm25", "fields": "title"},
    "c": {"type": "bm25", "stem": False},
    "rrf": {"type": "rrf"},
    "sum": {"type": "weighted", "weights": [1, 2, 3]},
    "re": mine("shortest", "factory_rerank"),
    "fix": mine("shortest", "factory_rewrite"),
    "say": mine("shortest", "factory_generate"),
    "cut": {"type": "chunk"},
}
SMALLEST = "dataset: data\nstages:\n  bm25: {type: bm25, k: 100}\npipelines:\n  - [bm25]\n"


def planned(pipelines, **extra):
    return {each.label: each for each in plan(config(pipelines, extra=extra, **STAGES)).pipelines}


def test_all_ablations_are_every_valid_subsequence():
    assert sorted(planned([["fix", ["a", "b"], "rrf", "re"]], ablations="all")) == sorted(
        f"{before}{middle}{after}"
        for before in ("", "fix > ")
        for middle in ("a", "b", "a + b > rrf")
        for after in ("", " > re")
    )


def test_named_ablations_remove_only_those_stages_and_a_fusion_left_with_one_lane():
    labels = planned([[["a", ["fix", "b"]], "rrf", "re"]], ablations=["a", "fix"])
    assert list(labels) == ["a + (fix > b) > rrf > re", "a + b > rrf > re", "fix > b > re", "b > re"]


def test_a_lane_that_goes_takes_its_weight():
    assert planned([[["a", "b", "c"], "sum"]], ablations=["b"])["a + c > sum"].chain[1].stage.weights == (1, 3)


def test_an_ablation_that_leaves_only_weights_of_zero_is_left_out():
    stages = {**STAGES, "sum": {"type": "weighted", "weights": [1, 0, 0]}}
    found = plan(config([[["a", "b", "c"], "sum"]], extra={"ablations": ["a"]}, **stages)).pipelines
    assert [each.label for each in found] == ["a + b + c > sum"]


def test_a_grid_varies_only_the_pipelines_that_have_its_stage():
    found = planned([["a", "re"], ["b"]], grid={"a.k": [1, 2], "re.options.x": [True]}, ablations=["re"])
    assert list(found) == [
        "a > re (a.k=1, re.options.x=true)",
        "a > re (a.k=2, re.options.x=true)",
        "b",
        "a (a.k=1)",
        "a (a.k=2)",
    ]
    first, second = found["a > re (a.k=2, re.options.x=true)"].chain
    assert (first.stage.k, second.stage.options) == (2, {"x": True})


@pytest.mark.parametrize(
    ("pipelines", "extra", "message"),
    [
        (["a"], {}, "Each is a list of stage names"),
        ([["aa"]], {}, "Did you mean `a`"),
        ([["a", "b"]], {}, "b would throw away"),
        ([["a", "rrf"]], {}, "rrf fuses lanes"),
        ([[["a", "b"], "re"]], {}, "put a fusion"),
        ([[["a"], "rrf"]], {}, "two or more"),
        ([[["a", "fix"], "rrf"]], {}, "a lane has no retriever"),
        ([[["a", ["cut", "b"]], "rrf"]], {}, "cannot be in a lane"),
        ([[["a", "b"], "sum"]], {}, "3 weights for 2 lanes"),
        ([[["a", "b"], "rrf"]], {"grid": {"rrf.weights": [[1, -1]]}}, "greater than or equal to 0"),
        ([[["a", "b", "c"], "sum"]], {"grid": {"sum.weights": [[0, 0, 0]]}}, "every weight of sum is 0"),
        ([["re"]], {}, "needs candidates"),
        ([["a", "fix"]], {}, "before the retriever"),
        ([["a", "say", "re"]], {}, "put it last"),
        ([["a", "cut"]], {}, "put it first"),
        ([["a"]], {"grid": {"a.kk": [1]}}, "no setting `kk`"),
        ([["a"]], {"grid": {"a.k": [5, 0]}}, "greater than or equal to 1"),
        ([["a"]], {"grid": {"b.k": [5]}}, "which no pipeline has"),
        ([["a"]], {"grid": {f"a.{name}": list(range(1, 999)) for name in ("k", "k1", "cost")}}, "more than 1,000"),
        ([["a"]], {"ablations": "some"}, "give `all`"),
        ([["a"]], {"metrics": ["ndgc@10"]}, "`metrics`"),
        ([["a"]], {"dataset": "nowhere"}, "dataset nowhere"),
        ([["a"]], {"dataset": "data/queries.jsonl"}, "has no corpus"),
        ([["a"]], {"dataset": {"path": "data", "splt": "dev"}}, "Did you mean `split`"),
        ([["a"]], {"datasets": ["data"]}, "two datasets are called data"),
        ([["cut", "a"]], {"dataset": {"path": "data", "match_on": "title"}}, "in chunks already"),
    ],
)
def test_a_mistake_is_named(pipelines, extra, message):
    with pytest.raises(InputError, match=message):
        planned(pipelines, **extra)


def test_validate_lists_every_mistake_with_its_line_and_quotes_no_value():
    text = SMALLEST.replace("k: 100}", "kk: sk-secret}\n  deep: {type: dens}") + "pipline: 1\n"
    Path("sweep.yaml").write_text(text)
    printed = cli("validate", "sweep.yaml", code=2).stdout
    assert "stage bm25 (line 3): there is no setting `kk`. Did you mean `k`?" in printed
    assert "stage deep (line 4): there is no type 'dens'. Did you mean `dense`?" in printed
    assert "Did you mean `pipelines`?" in printed
    assert "sk-secret" not in printed
    assert "`kk`" in cli("sweep", "sweep.yaml", code=2).stderr
    assert not Path(".ranktrace").exists()


def test_validate_imports_no_factory_and_still_takes_a_dataset():
    Path("heavy.py").write_text("raise SystemExit('imported')")
    Path("sweep.yaml").write_text(yaml.safe_dump(config([["a"]], a={"type": "factory", "factory": "heavy:make"})))
    assert cli_json("validate", "sweep.yaml")["pipelines"] == ["a"]
    Path("heavy.py").unlink()
    assert "there is no heavy" in cli("validate", "sweep.yaml", code=2).stdout
    Path("set.yaml").write_text("queries:\n  - {id: q, text: hello, relevant_doc_ids: [d]}\n")
    assert cli_json("validate", "set.yaml")["queries"] == 1


def test_a_config_saved_on_windows_is_read_from_any_folder(monkeypatch):
    Path("sweep.yaml").write_bytes(SMALLEST.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli_json("validate", "../sweep.yaml")["datasets"] == ["data"]


def test_every_stage_that_a_config_can_name_is_exported():
    for stage in BY_TYPE.values():
        assert stage.__name__ in ranktrace_experiments.__all__, "add it to ranktrace_experiments/__init__.py"
        assert getattr(ranktrace_experiments, stage.__name__) is stage


def test_every_exported_name_is_the_package_s_own():
    for name in ranktrace_experiments.__all__:
        assert getattr(ranktrace_experiments, name).__module__.startswith("ranktrace_experiments.")


def test_the_published_schema_is_current():
    published = (ROOT / "docs" / "sweep.schema.json").read_text()
    assert json.loads(published) == json.loads(cli("init", "--schema").stdout), "ranktrace init --schema prints it"


def test_init_writes_configs_that_fit_the_schema_and_replaces_nothing():
    cli("init", "start")
    validator = jsonschema_rs.validator_for(json.loads(Path("start/sweep.schema.json").read_text()))
    for path in (*Path("start").glob("*.yaml"), ROOT / "examples" / "sweep" / "scifact.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    for wrong in (SMALLEST.replace("k:", "kk:"), SMALLEST.replace("type: bm25, ", ""), SMALLEST.replace("100", "0")):
        assert not validator.is_valid(yaml.safe_load(wrong))
    assert len(cli_json("validate", "start/sweep.yaml")["pipelines"]) == 5
    cli("validate", "start/sample")
    Path("start/sweep.yaml").write_text("mine")
    assert "exists" in cli("init", "start", code=2).stderr
    assert Path("start/sweep.yaml").read_text() == "mine"
