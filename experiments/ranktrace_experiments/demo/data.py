"""The engineering wiki of an invented shop and what people ask it, written from templates and a fixed seed."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

# Each name comes with what someone who does not know it would say.
AREAS = {
    "invoice": "billing",
    "payroll": "salary",
    "checkout": "basket",
    "catalog": "product list",
    "shipping": "delivery",
    "loyalty": "bonus points",
    "refund": "money-back",
    "signup": "registration",
    "inventory": "stock",
    "voucher": "coupon",
}
PARTS = {"export": "download", "gateway": "endpoint", "queue": "backlog", "dashboard": "charts", "scheduler": "cron"}
TEAMS = ("Heron", "Kestrel", "Plover", "Magpie", "Osprey", "Wren", "Puffin", "Curlew", "Linnet", "Avocet")
CLUSTERS = ("Basalt", "Granite", "Marble", "Quartz", "Slate", "Flint", "Jasper", "Onyx")

_PEOPLE = ("Amara", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena")
_CITIES = ("Dublin", "Oslo", "Lisbon", "Warsaw", "Toronto", "Osaka")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
_MONTHS = ("January", "March", "April", "June", "August", "October", "November")
_CAUSES = ("an expired certificate", "a full disk", "a bad migration", "a retry storm", "a mistyped feature flag")
_CHATTER = (
    "How do I fix the {service} when it {symptom}? {person} saw it again on {day}. Nobody replied.",
    "The {service} {symptom}, again. What caused it? {person} restarted the {service} and it went away.",
    "Who is on call for the {service}? It {symptom}. {person} will ask around on {day}.",
    "{person} says the {service} {symptom}. Is the data backed up, and where? Closed as a duplicate.",
    "Was there an outage of the {service} on {day}? It {symptom} for {person}, but works for everyone else.",
)
_WORDINGS = {"plain": 13, "typo": 4, "loose": 3}
_PASTED = (
    " I get: ERROR worker-{worker} upstream request aborted after {seconds} s, giving up (attempt 3 of 3, status 502)"
)
_PASTED_SHARE = 0.25
_THREADS = 14
_RESTRICTED_SHARE = 0.3


@dataclass(frozen=True)
class Fault:
    name: str
    symptom: str
    loosely: str
    remedy: str


FAULTS = (
    Fault("timeouts", "times out", "hangs forever", "raise the connection pool to 40 and restart one worker at a time"),
    Fault("duplicates", "creates duplicates", "does it all twice", "pause the consumers and clear the retry table"),
    Fault("stale data", "shows stale data", "is a day behind", "flush the cache and check the replica's lag"),
    Fault("login errors", "rejects logins", "locks people out", "rotate the signing key and reload the proxy"),
    Fault("memory leaks", "runs out of memory", "keeps crashing", "halve the batch size and take a heap dump"),
)


@dataclass(frozen=True)
class WikiService:
    area: str
    part: str
    team: str
    cluster: str
    faults: tuple[Fault, ...]

    @property
    def name(self) -> str:
        return f"{self.area} {self.part}"


@dataclass(frozen=True)
class WikiPage:
    id: str
    kind: str
    title: str
    body: str
    restricted: bool = False

    @property
    def text(self) -> str:
        return f"{self.title}. {self.body}"


def page_id(kind: str, *names: str) -> str:
    return f"{kind}/{' '.join(names)}".lower().replace(" ", "-")


def _services(rng: random.Random) -> Iterator[WikiService]:
    for area, part in product(AREAS, PARTS):
        yield WikiService(area, part, rng.choice(TEAMS), rng.choice(CLUSTERS), tuple(rng.sample(FAULTS, 3)))


def _pages(rng: random.Random) -> Iterator[WikiPage]:
    for team in TEAMS:
        lead, deputy = rng.sample(_PEOPLE, 2)
        body = f"{lead} is on call this week, and {deputy} is the backup. The rota changes on {rng.choice(_DAYS)}s."
        yield WikiPage(page_id("team", team), "team", f"Team {team}: who is on call", body)
    for cluster in CLUSTERS:
        body = f"Data is backed up every {rng.choice((2, 4, 6, 12))} hours to {rng.choice(_CITIES)}, and kept 30 days."
        yield WikiPage(page_id("cluster", cluster), "cluster", f"Cluster {cluster}: where data is backed up", body)
    for service in SERVICES:
        yield from _service_pages(service, rng)


def _service_pages(service: WikiService, rng: random.Random) -> Iterator[WikiPage]:
    name, team = service.name, f"Team {service.team}"
    body = f"{team} owns it and is on call for it. Its data lives on Cluster {service.cluster}."
    yield WikiPage(page_id("service", name), "service", f"About the {name}", body)
    for fault in service.faults:
        body = f"When it {fault.symptom}, {fault.remedy}. If that does not fix it, escalate to {team}."
        yield WikiPage(page_id("runbook", name, fault.name), "runbook", f"Runbook for {name} {fault.name}", body)
    body = (
        f"The outage lasted {rng.randrange(20, 180, 5)} minutes and was caused by {rng.choice(_CAUSES)}. "
        f"{rng.choice(_PEOPLE)} of {team} led the response, and has added an alert."
    )
    title = f"Postmortem of the {rng.choice(_MONTHS)} {name} outage"
    yield WikiPage(page_id("postmortem", name), "postmortem", title, body, rng.random() < _RESTRICTED_SHARE)
    for number in range(1, rng.randint(2, _THREADS) + 1):
        fault = rng.choice(service.faults)
        words = {"service": name, "symptom": fault.symptom, "person": rng.choice(_PEOPLE), "day": rng.choice(_DAYS)}
        body = f"{rng.choice(_CHATTER).format(**words)} Moved to {team}."
        yield WikiPage(page_id("chat", name, str(number)), "chat", f"{name.capitalize()} {fault.symptom}", body)


SERVICES = tuple(_services(random.Random(1)))
PAGES = tuple(_pages(random.Random(2)))


def labelled(count: int) -> list[dict[str, Any]]:
    """Distinct questions, as records for `evaluate`."""
    found: dict[str, dict[str, Any]] = {}
    questions = _questions(random.Random(3))
    while len(found) < count:
        question = next(questions)
        found.setdefault(question["text"], {"id": f"q{len(found) + 1}", **question})
    return list(found.values())


def unlabelled(count: int) -> list[str]:
    """Some have a line of a log pasted in, as no labelled question has."""
    questions, rng = _questions(random.Random(4)), random.Random(5)
    texts = [next(questions)["text"] for _ in range(count)]
    for at in rng.sample(range(count), round(_PASTED_SHARE * count)):
        texts[at] += _PASTED.format(worker=rng.randint(1, 9), seconds=rng.randrange(30, 90))
    return texts


def _questions(rng: random.Random) -> Iterator[dict[str, Any]]:
    while True:
        service = rng.choice(SERVICES)
        [wording] = rng.choices(list(_WORDINGS), list(_WORDINGS.values()))
        name, fault = _called(service, wording, rng), rng.choice(service.faults)
        symptom = fault.loosely if wording == "loose" else fault.symptom
        about = page_id("service", service.name)
        topic, text, relevant = rng.choice(
            [
                ("fix", f"How do I fix the {name} when it {symptom}?", [page_id("runbook", service.name, fault.name)]),
                ("outage", f"What caused the {name} outage?", [page_id("postmortem", service.name)]),
                ("on call", f"Who is on call for the {name}?", [about, page_id("team", service.team)]),
                ("backups", f"Where is the {name}'s data backed up?", [about, page_id("cluster", service.cluster)]),
            ]
        )
        metadata = {"topic": topic, "wording": wording, "hops": len(relevant)}
        yield {"text": text, "relevant_doc_ids": relevant, "metadata": metadata}


def _called(service: WikiService, wording: str, rng: random.Random) -> str:
    area, part = service.area, service.part
    if wording == "loose":
        return f"{AREAS[area]} {rng.choice((part, PARTS[part]))}"
    if wording == "typo":
        at = rng.randrange(3, len(area) - 1)
        return f"{area[:at]}{area[at + 1 :]} {part}"
    return service.name
