"""Input and results that are too large: each is refused or set aside, in a process whose memory is capped."""

import gzip
import json
import os
import resource
import subprocess
from pathlib import Path

import pytest

from ranktrace._errors import InputError
from ranktrace._export.spool import spool_folder
from ranktrace._export.wire import encode_request
from ranktrace._lineage import Ranking
from ranktrace_collector import open_store, otlp_files
from ranktrace_collector.ingest import request
from ranktrace_collector.ingest.request import MAX_SAVED, decode_request
from ranktrace_collector.store import spool as intake
from tests.collector.ingest.test_imported_traces import payload
from tests.collector.samples import http, put, rows, search, spool, stored
from tests.collector.test_otlp_files import as_json, framed
from tests.support import cli


def capped(*arguments, **options):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))

    done = cli(*arguments, preexec_fn=cap, **options)
    assert "Traceback" not in done.stderr
    return done


def sparse(path, start=b""):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(4 << 30)
    return path


def empty_spans(count):
    """Two bytes each, in one scope of one resource."""
    body = b"\x12\x00" * count
    for tag in (b"\x12", b"\x0a"):
        length = bytes(len(body) >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)) + b"\0"
        body = tag + length + body
    return body


def empty_json_spans(count):
    return b'{"resourceSpans": [{"scopeSpans": [{"spans": [' + b"{}," * count + b"{}]}]}]}"


def test_import_refuses_each_oversize_file_and_stores_the_others(db):
    bomb = gzip.compress(b"x" * (16 << 20)) * 256
    contents = {
        "bomb": bomb,
        "framed bomb": framed([bomb]),
        "spans": gzip.compress(empty_spans(30_000_000), 1),
        "JSON spans": gzip.compress(empty_json_spans(20_000_000), 1),
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
    good = as_json(encode_request([search()])) + b"\n"
    files = [*contents, sparse("zeros"), sparse("endless line", good), sparse("huge", b"\n"), "/dev/zero"]
    Path("good").write_bytes(encode_request([search()]))
    result = json.loads(capped("import", *files, "good", "--db", db, "--json", code=2).stdout)
    assert [problem.partition(":")[0] for problem in result["problems"]] == files
    assert result["traces"] == 2


@pytest.mark.parametrize("line", ["y", "{}"])
def test_import_ends_on_a_pipe_that_does_not(db, line):
    with subprocess.Popen(["yes", line], stdout=subprocess.PIPE) as endless:
        assert "not read" in capped("import", "/dev/stdin", "--db", db, stdin=endless.stdout, code=2).stderr


def test_import_names_only_so_many_bad_lines_and_reads_on(db):
    Path("mixed").write_bytes(b"{}\n" + b"bad\n" * 1_500 + as_json(encode_request([search()])))
    with open_store(db, create=True) as store:
        result = otlp_files.import_files(store, [Path("mixed")])
    assert (result.stored, len(result.problems)) == (5, 1_001)
    assert "500 more" in result.problems[-1]


def test_a_spool_file_that_cannot_be_taken_is_set_aside(db):
    spool(db, trace := search())
    folder = spool_folder(db)
    assert sparse(folder / "0-huge.otlp").stat().st_size > MAX_SAVED
    (folder / "0-spans.otlp").write_bytes(empty_spans(30_000_000))
    (folder / "0-device.otlp").symlink_to("/dev/zero")
    os.mkfifo(folder / "0-pipe.otlp")
    listed = capped("traces", "--db", db)
    assert trace.id in listed.stdout
    kept = [path.name for path in folder.glob("*.otlp*")]
    assert len(kept) == 4 and all(name.endswith(".rejected") and name in listed.stderr for name in kept)


def test_a_large_spool_file_is_stored_whole_in_parts(db, monkeypatch):
    monkeypatch.setattr(intake, "_COMMIT_BYTES", 2_000)
    monkeypatch.setattr(intake, "_PART_BYTES", 1_000)
    path = spool(db, *(traces := [search(ms) for ms in range(1, 8)]))
    with open_store(db) as store:
        assert stored(store) == traces
    assert not path.exists()


def test_a_small_body_that_would_parse_to_gigabytes_is_refused(serve):
    running = serve()
    for media, body in (("x-protobuf", empty_spans(30_000_000)), ("json", empty_json_spans(20_000_000))):
        headers = {"content-type": f"application/{media}", "content-encoding": "gzip"}
        answer = http(running, "POST", "/v1/traces", content=gzip.compress(body, 1), headers=headers)
        assert answer.status_code == 400 and b"too many spans" in answer.content


def test_counting_a_request_s_messages_accepts_what_protobuf_does(monkeypatch):
    body = payload("haystack_k5") + encode_request([search(lane=Ranking(list("abc")))])
    expected = decode_request(body)
    monkeypatch.setattr(request, "_SMALL", 0)
    assert decode_request(body) == expected
    for cut in (body[:-1], body[:100], body + b"\x0f"):
        with pytest.raises(InputError, match="not an OTLP"):
            decode_request(cut)


def test_sql_refuses_a_query_or_a_result_that_is_too_large(db):
    with open_store(db, create=True) as store:
        put(store, search())
        with pytest.raises(InputError, match="outside strings"):
            rows(store, f"SELECT 1 IN ({'1,' * 500_000} 1)")
        assert rows(store, f"SELECT length('{'x' * 1_000_000}')") == [(1_000_000,)]
    with open("/dev/zero") as endless:
        assert "characters" in capped("sql", "-", "--db", db, stdin=endless, code=2).stderr
    refused = capped("sql", "SELECT repeat('x', 999) FROM range(10000000000)", "--limit", 0, "--db", db, code=2)
    assert "512 MiB" in refused.stderr and not refused.stdout


@pytest.mark.parametrize(("limit", "shown"), [(0, 20_000), (8_192, 8_192), (20_000, 20_000)])
def test_sql_prints_a_long_result_whole(db, limit, shown):
    spool(db, search())
    command = "sql", "SELECT range AS n FROM range(20000)", "--limit", limit, "--db", db
    expected = {"columns": ["n"], "rows": [[n] for n in range(shown)], "truncated": shown < 20_000}
    assert json.loads(cli(*command, "--json").stdout) == expected
    assert cli(*command).stdout.split() == ["n", *map(str, range(shown))]


@pytest.mark.parametrize("place", ["file", "collector", "folder"])
def test_sql_cannot_fill_the_disk(place, db, folder, serve, tmp_path):
    """The rows that are sorted here would take 50 GB."""
    place = serve(memory=256 << 20).url if place == "collector" else db if place == "file" else folder
    with open_store(place, create=True) as store:
        put(store, trace := search())
    query = "SELECT repeat('x', 5000) || range AS text FROM range(10000000) ORDER BY hash(text)"
    assert "temporary files" in cli("sql", query, "--db", place, code=2).stderr
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 50 << 20
    with open_store(place) as store:
        assert stored(store) == [trace]
