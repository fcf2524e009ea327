"""Oversize input is refused with exit 2, in a process that could not hold it."""

import gzip
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ranktrace_evaluation import InputError
from ranktrace_evaluation.datasets import read_corpus, read_queries, read_trec_run
from tests.evaluation.qrels import read_qrels

MIB, GIB = 1 << 20, 1 << 30
QUERY = '{"id": "q", "text": "t", "relevant_doc_ids": ["a"]}\n'
READERS = (read_queries, read_qrels, read_trec_run, lambda path: list(read_corpus(path)))


def sparse(name, size):
    with open(name, "wb") as file:
        file.truncate(size)
    return name


@pytest.mark.parametrize(
    "arguments",
    ["app:search --queries BIG", "app:search --queries q.jsonl --corpus BIG", "--trec-run BIG --qrels q.jsonl"],
)
def test_the_command_exits_with_2_under_a_memory_cap(arguments):
    Path("q.jsonl").write_text(QUERY)
    Path("app.py").write_text("def search(query): return ['a']\n")
    cap = f"import resource; resource.setrlimit({resource.RLIMIT_AS}, ({3 * GIB}, {3 * GIB}))"
    command = [sys.executable, "-c", f"{cap}; from ranktrace_cli.main import main; main()", "evaluate"]
    arguments = arguments.replace("BIG", sparse("big.txt", 4 * GIB)).split()
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "big.txt" in done.stderr
    assert "limit" in done.stderr


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("name", "size"), [("a.parquet", 65 * GIB), ("a.tsv", 65 * MIB), ("a.json", 257 * MIB), ("a.jsonl", GIB)]
)
def test_a_large_file_or_an_endless_line(read, name, size):
    with pytest.raises(InputError, match="than the limit"):
        read(sparse(name, size))


@pytest.mark.parametrize("read", READERS)
def test_a_pipe_or_a_device_is_never_opened(read):
    os.mkfifo("pipe")
    for path in ("pipe", "/dev/zero"):
        with pytest.raises(InputError, match="pipe or a device"):
            read(path)


def test_a_gzip_bomb_of_short_lines():
    Path("a.jsonl.gz").write_bytes(gzip.compress((b" " * 1023 + b"\n") * 1024) * 128)
    with pytest.raises(InputError, match="times its size"):
        list(read_corpus("a.jsonl.gz"))


@pytest.mark.parametrize(
    "text",
    [
        "l0: &l0 [x]\n" + "".join(f"l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 9}]\n" for n in range(30)),
        f"a: &a {'x' * 100_000}\nb: &b [{'*a, ' * 100}]\nc: [{'*b, ' * 100}]\n",
    ],
    ids=["many values", "long values"],
)
def test_yaml_aliases(text):
    Path("a.yaml").write_text(text)
    with pytest.raises(InputError, match="aliases"):
        read_queries("a.yaml")


@pytest.mark.parametrize("depth", [200, 100_000])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.yaml"])
def test_deep_nesting(name, depth):
    Path(name).write_text(f'{{"id": "q", "text": "t", "more": {"[" * depth}{"]" * depth}}}\n')
    with pytest.raises(InputError, match="nested"):
        read_queries(name)


def test_parquet_that_inflates():
    def repeat(value, times):
        return pa.DictionaryArray.from_arrays(np.zeros(times, np.int32), [value])

    pq.write_table(pa.table({"id": repeat("q", 2_000_001), "text": repeat("t", 2_000_001)}), "rows.parquet")
    pq.write_table(
        pa.table({"id": repeat("q", 10_000), "text": repeat("t" * 500_000, 10_000)}),
        "wide.parquet",
        store_schema=False,
        write_statistics=False,
    )
    for name in ("rows.parquet", "wide.parquet"):
        with pytest.raises(InputError, match="than the limit"):
            read_queries(name)
