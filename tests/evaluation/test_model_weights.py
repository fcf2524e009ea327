"""A cache goes by a model's weights, not by its name."""

import importlib.util
from pathlib import Path

from ranktrace_experiments import Dense
from ranktrace_experiments.stages.base import Corpus, StageContext
from tests.support import require


def test_a_hub_model_that_was_updated_is_another(monkeypatch):
    require(importlib.util.find_spec("huggingface_hub"), "huggingface_hub is not installed")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    model = Path("hub/models--shop--encoder")
    (model / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        (model / "snapshots" / commit).mkdir(parents=True)
        (model / "snapshots" / commit / "config.json").write_text("{}")
        (model / "refs/main").write_text(commit)
        assert Dense(model="shop/encoder").weights(StageContext(Corpus(list))) == ["shop/encoder", commit]
