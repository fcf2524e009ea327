"""The public service: asks the retrieval service, hides staff articles, and keeps the best three."""

import contextlib
import os

import httpx
from fastapi import FastAPI

import ranktrace as rt
from ranktrace.http import instrument

rt.configure(
    "gateway",
    endpoint=os.environ.get("COLLECTOR_URL", "http://127.0.0.1:4318"),
    sample_rate=float(os.environ.get("SAMPLE_RATE", "1")),
)

STAFF_ONLY = {"admin-reset", "refund-limits"}
retrieval = instrument(httpx.AsyncClient(base_url=os.environ.get("RETRIEVAL_URL", "http://127.0.0.1:8001"), timeout=30))


@rt.operator("retrieve")
async def candidates(query):
    response = await retrieval.get("/candidates", params={"query": query})
    return response.raise_for_status().json()


@rt.operator("filter", rule=rt.rules.Predicate(), required=True)
def public(hits):
    return [hit for hit in hits if hit["id"] not in STAFF_ONLY]


top = rt.ops.top_k(3, name="top")


@rt.pipeline(candidates=lambda answer: answer["hits"])
async def search(query):
    return {"hits": top(public(await candidates(query))), "trace": rt.trace_id()}


@contextlib.asynccontextmanager
async def lifespan(app):
    yield
    await retrieval.aclose()


app = FastAPI(lifespan=lifespan)


@app.get("/search")
async def answer(q: str):
    return await search(q)
