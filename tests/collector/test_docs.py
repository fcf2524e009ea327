"""The reference pages say what the code does."""

import re

from ranktrace._export.wire import Lineage
from ranktrace._lineage import Feedback, Ranking
from ranktrace_collector import open_store
from ranktrace_collector.store.schema import VIEWS
from tests.collector.samples import put, rows, search
from tests.support import ROOT


def test_the_sql_page_s_examples_find_rows_and_every_column_is_described(db):
    page = (ROOT / "docs" / "sql.md").read_text(encoding="utf-8")
    found, empty = search(lane=Ranking(["doc-7"])), search()
    empty = empty._replace(root=empty.root._replace(output=Ranking([])))
    with open_store(db, create=True) as store:
        put(store, found, empty, Feedback("1", found.id, "b", "click", 1.0, 1))
        assert [len(rows(store, query)) for query in re.findall(r"```sql\n(.*?)```", page, re.S)] == [4, 1, 1, 1]
        common, *sections = page.partition("## Views")[2].split("### ")
        for view, section in zip(VIEWS, sections, strict=True):
            assert set(next(store.sql(f"FROM {view}")).schema.names) <= set(re.findall(r"`(\w+)`", common + section))


def test_the_formats_page_has_every_field_with_its_number():
    page = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    fields = [*Lineage.DESCRIPTOR.fields, *Lineage.DESCRIPTOR.fields_by_name["output"].message_type.fields]
    assert re.findall(r"(\w+) = (\d+);", page) == [(field.name, str(field.number)) for field in fields]
