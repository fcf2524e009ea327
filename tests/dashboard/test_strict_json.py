import json
from dataclasses import dataclass, field

from ranktrace_dashboard.strict_json import dumps


@dataclass
class Row:
    scores: tuple
    rank: int | None = None
    note: str | None = field(default=None, metadata={"optional": True})


def test_what_json_has_no_number_for_is_a_string_and_an_optional_field_is_absent_at_any_depth():
    text = dumps({"rows": [Row((0.5, float("nan"), float("-inf")))]})
    assert json.loads(text) == {"rows": [{"scores": [0.5, "NaN", "-Infinity"], "rank": None}]}


def test_half_a_surrogate_pair_is_kept():
    assert json.loads(dumps(Row((), note="\ud800")).encode())["note"] == "\ud800"
