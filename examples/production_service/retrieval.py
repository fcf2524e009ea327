"""The inner service: two lanes over a small help centre, fused."""

import os

from fastapi import FastAPI

import ranktrace as rt
from ranktrace.http import Middleware

rt.configure("retrieval", endpoint=os.environ.get("COLLECTOR_URL", "http://127.0.0.1:4318"))

ARTICLES = {
    "reset-password": "Reset your password from the sign-in page",
    "password-rules": "Rules for a strong password",
    "admin-reset": "Reset the password of any account as an administrator",
    "two-factor": "Turn on two-factor sign-in for your account",
    "close-account": "Close your account and export your data",
    "refunds": "Ask for a refund of a payment",
    "refund-limits": "Limits on the refunds that staff may approve",
    "invoices": "Download the invoice for a payment",
    "change-card": "Change the card that payments are taken from",
    "export-data": "Export your data as a spreadsheet",
}


def best(query, features, k):
    wanted = features(query.lower())
    scores = {id: len(wanted & features(text.lower())) / len(text) ** 0.5 for id, text in ARTICLES.items()}
    return [{"id": id, "score": scores[id]} for id in sorted(scores, key=scores.get, reverse=True)[:k]]


@rt.operator("retrieve", rule=rt.rules.Prefix())
def words(query, k=6):
    return best(query, lambda text: set(text.split()), k)


@rt.operator("retrieve", rule=rt.rules.Prefix())
def trigrams(query, k=6):
    return best(query, lambda text: {text[start : start + 3] for start in range(len(text) - 2)}, k)


fusion = rt.ops.rrf(5, name="fusion")


@rt.pipeline
def hybrid(query):
    return fusion(words(query), trigrams(query))


app = FastAPI()
# Only the gateway can reach this service.
app.add_middleware(Middleware, trust=True)


@app.get("/candidates")
def candidates(query: str):
    return hybrid(query)
