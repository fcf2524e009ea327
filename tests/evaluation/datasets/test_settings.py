"""Configs and plans are read as plain values."""

from pathlib import Path

import pytest

from ranktrace_evaluation import InputError
from ranktrace_evaluation.datasets.trees import read_settings


def test_numbers_and_truth_values_are_plain_and_the_rest_is_text():
    Path("a.yaml").write_text("values: [10, 1e-3, true, ~, '10', 0010, no]\n2024: {}\n")
    settings = read_settings(Path("a.yaml"))
    assert settings == {"values": [10, 0.001, True, None, "10", "0010", "no"], "2024": {}}
    assert settings["2024"].line == 2


@pytest.mark.parametrize(
    ("name", "text", "says"), [("a.json", "{}\n{}", "several"), ("a.yaml", "a: lambda x: x", "line 1: .*Quote")]
)
def test_a_slip_is_named(name, text, says):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=says):
        read_settings(Path(name))
