"""Fuzz the lineage decoder: `python -m tests.collector.fuzz_lineage CORPUS_FOLDER -max_total_time=600`, with atheris.

The decoder may refuse any input, but only with a WireError, and what it accepts must reach a reader intact.
"""

import json
import sys
from pathlib import Path


def check(packed):
    from ranktrace._export import wire
    from ranktrace_collector.ingest import lineage
    from ranktrace_collector.ingest.request import Envelope
    from ranktrace_collector.store.arrow import assemble, span_table

    try:
        decoded = lineage.decode_lineage(packed)
    except lineage.WireError:
        return False
    table = span_table([(decoded, Envelope("service", "0" * 32, 1, 0, 0, 0, len(packed)))], [True])
    table.validate(full=True)
    ((trace,),) = assemble(table.to_batches()[0])
    call = trace.root or trace.calls[0]
    assert len(call.received) == len(call.wiring.inputs)
    assert trace.complete in (True, False)
    hash(call.wiring)
    json.dumps(call.wiring, ensure_ascii=False, allow_nan=False).encode()
    for ranking, sent in ((call.output, decoded.output), (call.cut, decoded.cut)):
        assert (ranking is None) == (sent is None)
        if ranking is not None:
            assert len(ranking.ids) == sent.length
            assert wire.SEPARATOR.join(ranking.ids) == sent.ids
            assert ranking.scores is None or len(ranking.scores) == sent.length
    again = lineage.decode_lineage(wire.encode_call(trace, call))
    assert lineage.decode_wiring(again.wiring) == call.wiring
    return True


def seeds():
    from ranktrace._export.wire import encode_call
    from ranktrace._lineage import Ranking
    from tests.collector.samples import search

    lane = Ranking(["a", ""], [None, 1.0], 3, True)
    trace = search(1, lane, id="0" * 32, labels={"a": [1]}, documents={"a": {"text": "t"}}, run="r", query_id="q")
    ruled = trace.calls[2]._replace(wiring=trace.calls[2].wiring._replace(rule='{"a":1}', flags=("step",), parent=3))
    return [encode_call(trace, call) for call in (*trace.calls, trace.root, ruled._replace(text="t", error="e"))]


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["ranktrace"]):
        Path(sys.argv[1]).mkdir(exist_ok=True)
        for number, seed in enumerate(seeds()):
            (Path(sys.argv[1]) / f"seed-{number}").write_bytes(seed)
            check(seed)  # So that the decoder is imported here, and instrumented.
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
