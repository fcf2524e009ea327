import pytest

from ranktrace_cli.output import show_sections
from ranktrace_evaluation import formats
from ranktrace_evaluation.sections import Section, Table, markdown


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (formats.metric(0.12345678), "0.1235"),
        (formats.signed(-0.25), "-0.2500"),
        (formats.signed(-1e-9), "0.0000"),
        (formats.span(-0.1, 0.2, sign=True), "-0.1000 to +0.2000"),
        (formats.span(0.5, 0.500001), "0.5000"),
        (formats.score(123456.7), "123,457"),
        (formats.percent(0.9999), "over 99.9%"),
        (formats.exact_percent(0.975), "97.5%"),
        (formats.p_value(0.0002), "<0.001"),
        (formats.duration(5.26), "5.26 ms"),
        (formats.duration(12_345), "12.3 s"),
        (formats.milliseconds(1234.5, sign=True), "+1,234"),
        (formats.amount(0.5), "0.50"),
        (formats.amount(-0.0000123, sign=True), "-0.000012"),
        (formats.counted(1200, "call"), "1,200 calls"),
        (formats.some_queries(list("abcde")), "5 queries (a, b, c and 2 more)"),
        (formats.joined(list("abc")), "a, b and c"),
        (formats.ended("why? "), "why?"),
        (formats.shortened("abcdefgh", 6), "abc..."),
    ],
)
def test_how_each_thing_is_written(written, expected):
    assert written == expected


@pytest.mark.parametrize("name", ["metric", "signed", "score", "number", "percent", "duration", "amount"])
def test_an_unknown_number_is_written_as_nothing(name):
    assert getattr(formats, name)(None) == ""


def test_a_table_leaves_out_the_columns_that_no_row_fills():
    rows = [{"name": "a", "cost": "", "lost": "", "n": "1"}, {"name": "b", "n": "20"}]
    assert Table.of(rows, text=["name"]) == Table(["name", "n"], [["a", "1"], ["b", "20"]], [1])
    assert Table.of(rows, keep=["lost"]).header == ["name", "lost", "n"]


SECTIONS = [
    Section(sentences=["It fell."], warnings=["few queries"]),
    Section("Nothing here", table=Table.of([])),
    Section("Why", items=["a cut"], table=Table(["name", "n"], [["a", "20"]], [1]), notes=["See above."]),
]


def test_sections_in_the_terminal(capsys):
    show_sections(SECTIONS)
    assert capsys.readouterr() == (
        "It fell.\n\nWhy:\n  a cut\nname   n\na     20\nSee above.\n",
        "warning: few queries\n",
    )


def test_sections_in_markdown():
    assert markdown(SECTIONS, "Run a").split("\n\n") == [
        *("## Run a", "It fell.", "### Warnings", "- few queries", "### Why", "- a cut"),
        *("| name | n |\n|---|--:|\n| a | 20 |", "See above.\n"),
    ]


def test_users_text_stays_text_in_every_part(capsys):
    text = "[bold]x[/bold] <b>|\x1b[2J\nnext"
    section = Section(text, [text], [text], Table([text], [[text]]), [text], [text])
    show_sections([section])
    assert "".join(capsys.readouterr()).count("[bold]x[/bold] <b>|\\x1b[2J next") == 7
    assert markdown([section], text).count(r"\[bold\]x\[/bold\] \<b>\| \[2J next") == 8
