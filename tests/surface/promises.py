"""The listing of what is public, and what counts as breaking it."""

import re
from pathlib import Path

import yaml

LISTING = Path(__file__).with_name("public.yaml")
_HEADER = """\
# Every exported name. Those that the user docs show are promised. Written by `python -m tests.surface`.
#   2.name       a parameter that may be given second        name=value   its default
#   name!        one that must be given                      name<type>   a field, key or column
"""
_MEMBER = re.compile(r"(?:(\d+)\.)?([^=!<]+)(.*)", re.S)


def load():
    return yaml.safe_load(LISTING.read_text(encoding="utf-8"))


def save(surface):
    LISTING.write_text(_HEADER + yaml.safe_dump(surface, default_flow_style=None, width=110), encoding="utf-8")


def _parsed(members):
    return {found[2]: (found[1], found[3], found[0]) for found in map(_MEMBER.fullmatch, members)}


def broken(promised, actual):
    """What would stop a program that was written against `promised`."""
    for section, subjects in promised.items():
        for subject, members in subjects.items():
            if subject not in actual.get(section, {}):
                yield f"{subject} is gone"
                continue
            old, new = _parsed(members), _parsed(actual[section][subject])
            for name, (position, detail, text) in old.items():
                if name not in new:
                    yield f"{subject}: {text} is gone"
                elif position not in (None, new[name][0]) or detail not in ("!", new[name][1]):
                    yield f"{subject}: {text} is now {new[name][2]}"
            for name, (_, detail, _) in new.items():
                if name not in old and detail == "!":
                    yield f"{subject}: {name} is new, and must be given"


def unlisted(promised, actual):
    for section, subjects in actual.items():
        for subject, members in subjects.items():
            if (listed := promised.get(section, {}).get(subject)) is None:
                yield subject
            else:
                yield from (f"{subject}: {member}" for member in members if member not in listed)
