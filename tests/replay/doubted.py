"""A pipeline whose cut has no rule, so that its answers without `hide` are `inferred`."""

import ranktrace as rt
from tests.replay.toy import lane

CONDITION = "if `top` keeps the first `k`, as all 20 searches suggest"

first = lane("first", lambda query, n: -n)
hide = rt.ops.keep(lambda hit: hit[0] != "d0", name="hide")


@rt.operator("select")
def top(hits, k=10):
    return hits[:k]


def search(query):
    return top(hide(first(query)))


declared = rt.ops.top_k(10, name="declared")


def search_mostly_by_rule(query):
    """One query in five is inferred."""
    hits = hide(first(query))
    return declared(hits) if int(query[1:]) % 5 else top(hits)
