"""An experiment's pipeline, in data frames."""

import pandas as pd

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, keyword_search

model = CrossEncoder()


@rt.operator("retrieve")
def bm25(query, num_results=30):
    rows = [(c["id"], c["text"], c["year"], score) for c, score in keyword_search(query, num_results)]
    return pd.DataFrame(rows, columns=["docno", "text", "year", "score"])


@rt.operator("filter")
def since(frame, year=2018):
    return frame[frame["year"] >= year]


@rt.operator("rerank")
def neural(query, frame):
    scored = frame.assign(score=model.predict([(query, text) for text in frame["text"]]))
    return scored.sort_values("score", ascending=False).reset_index(drop=True)


@rt.pipeline
def search(query):
    return neural(query, since(bm25(query))).head(10)
