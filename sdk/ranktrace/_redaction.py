"""Where raw text stops. Everything recorded of a search has been through a `Redactor`."""

from __future__ import annotations

import hashlib
import json
import math
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, islice
from typing import Any

from ranktrace import _health
from ranktrace._errors import InputError
from ranktrace._secrets import Detector, find, id_detectors, secret_name, text_detectors

MAX_TEXT = 4096
"""Characters of a query, a rewrite, an answer or a snippet."""
MAX_VALUE = 1024
"""Characters of an error's message, of an argument's JSON, and of a string in metadata."""
MAX_ITEMS = 64
"""Values in one argument or one metadata mapping, at all depths together."""
MAX_NAME = 128
MAX_ID = 2048
PASSAGE_WORDS = 6
PASSAGE_CHARACTERS = 20
"""In a script that is written without spaces."""
SENTENCE_CHARACTERS = 8
"""The same, where there is a full stop or a comma."""

_SHORTEST_SECRET = 15
"""Of those that are only letters, digits, underscores and one dash, as most ids are."""
_WORD_BYTES = (string.ascii_letters + string.digits + "_").encode()
_OVERHANG = 512
"""How far past a cut to look, so that a secret which straddles the cut is still recognised."""
_SPACE = r"\s\u200b\u1361"
_UNSPACED = (
    r"\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\u3040-\u30ff\u3400-\u9fff\ua000-\ua48f"
    r"\ua980-\ua9df\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
_WORDS = re.compile(rf"(?:[^{_SPACE}]*[{_SPACE}]){{{PASSAGE_WORDS - 1}}}")
_UNSPACED_WORDS = re.compile(
    rf"(?:[^{_UNSPACED}]*[{_UNSPACED}]){{{PASSAGE_CHARACTERS}}}"
    rf"|(?=[^\u3002\uff0c]*[\u3002\uff0c])(?:[^{_UNSPACED}]*[{_UNSPACED}]){{{SENTENCE_CHARACTERS}}}"
)
_SEVERAL_WORDS = re.compile(rf"[^{_SPACE}]*[{_SPACE}]|(?![^/]*/)[^{_UNSPACED}]*[{_UNSPACED}]")
"""It has a space, or is in a script without spaces and is no path."""
_VALUE_MARK = re.compile(r"[\d:=]")
_RECORD = re.compile(
    r"\n *(?! )(?:"
    r"""\{[^\n:=]*[:=]|[\[(] *(?:["'][^\n"']*["'] *[,\]]|[{\[]["'])"""  # JSON, or Python's dict, list or tuple
    r"|<[A-Za-z?][^\n>]*>[^\n<]*<|[\w.]+\(\w+="  # XML, or an object's `repr`
    r"|\w+[:=][^\n,;/]+[,;] ?\w+[:=]"  # name=value pairs
    r"|[^\n,;/]*(?=[,;]\S)[^\n/]*?(?<=[^\W\d]{2})[,;][^\s,;_][^\n,;/]*[,;][^\s_]"  # a row of CSV
    r")"
)
_HASH = re.compile("hash:[0-9a-f]{20}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ASCII_SPACES = b" \t\r\v\f\x1c\x1d\x1e\x1f"
_BREAKS = (
    bytes.maketrans(_ASCII_SPACES, b" " * len(_ASCII_SPACES)),
    bytes(byte for byte in range(256) if byte not in b"\n" + _ASCII_SPACES),
)
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(frozen=True, slots=True, kw_only=True)
class Redaction:
    """What to remove or record, beyond the defaults. Pass it as `configure(redact=...)`."""

    patterns: Sequence[str | re.Pattern[str]] = ()
    """Regular expressions whose matches in text become `[redacted]`."""
    function: Callable[[str], str | None] | None = None
    """Applied to text before the patterns. If it raises or returns None, the text is dropped."""
    id_key: str | bytes | None = field(default=None, repr=False)
    """Hash every document id with this key."""
    drop_query: bool = False
    """Record no free text: no query, rewrite, answer, string argument or exception message."""
    snippets: int = 0
    """Characters of each document's text to record."""
    metadata: bool = False
    """Record each document's metadata."""
    answers: bool = False
    """Record answers, and the rewrites and arguments that may quote documents."""
    errors: bool = False
    """Record exceptions' messages in full."""
    hash_passages: bool = True
    """Hash an id that looks like a passage. Turn it off if your ids are long titles."""

    def __post_init__(self) -> None:
        given = [self.patterns] if isinstance(self.patterns, str | re.Pattern) else self.patterns
        try:
            object.__setattr__(self, "patterns", tuple(map(re.compile, given)))
        except (re.error, TypeError) as error:
            raise InputError(f"Redaction(patterns=...) takes regular expressions: {error}.") from None
        if self.function is not None and not callable(self.function):
            raise InputError("Redaction(function=...) takes a function from text to text.")
        if self.id_key is not None and not (isinstance(self.id_key, str | bytes) and self.id_key):
            raise InputError("Redaction(id_key=...) takes a secret that is not empty, as text or bytes.")
        if type(self.snippets) is not int or not 0 <= self.snippets <= MAX_TEXT:
            raise InputError(f"Redaction(snippets=...) takes a number of characters from 0 to {MAX_TEXT}.")


def is_passage(text: str) -> bool:
    """Whether it reads as prose rather than as a name, in any script."""
    return bool(_WORDS.match(text) or (not text.isascii() and _UNSPACED_WORDS.match(text)))


def _has_record(lines: str) -> bool:
    return "\t" in lines or (any(map(lines.__contains__, "{[(<,;")) and _RECORD.search(f"\n{lines}") is not None)


def _is_short_text(id: str) -> bool:
    """Words with a value among them, as opposed to a name, a number or a path."""
    return bool(_VALUE_MARK.search(id) and _SEVERAL_WORDS.match(id))


def _may_find(text: str, detectors: list[Detector]) -> bool:
    return any(detector.pattern.search(text) for detector in detectors)


class _Withheld(Exception):
    """A value is too large, or is not JSON."""


class Redactor:
    """Applies a `Redaction`. Its methods run in the caller's thread, and never raise."""

    def __init__(self, redaction: Redaction | None = None, *, detect: bool = True) -> None:
        """With `detect` off, text and ids are only bounded and made safe to encode."""
        self.redaction = redaction = redaction or Redaction()
        self.wants_documents = bool(redaction.snippets or redaction.metadata)
        self._detect = detect
        self._hash_passages = detect and redaction.hash_passages
        self._patterns = [re.compile(pattern) for pattern in redaction.patterns]
        key = redaction.id_key.encode() if isinstance(redaction.id_key, str) else redaction.id_key
        self._keyed = key is not None
        self._hasher = hashlib.blake2b(digest_size=10, key=hashlib.blake2b(key).digest() if key else b"")

    def text(self, text: str) -> str | None:
        """A query, rewrite, answer or string argument. Equal to `text` if nothing changed; None if dropped."""
        return None if self.redaction.drop_query else self._scrub(text, MAX_TEXT)

    def name(self, name: object) -> str:
        """The name of an argument that may have come from data, as in `search(**request)`."""
        name = _SURROGATE.sub("\ufffd", str(name)[: MAX_NAME + _OVERHANG])
        if self._detect and (detectors := text_detectors(name)):
            return _replace(name[:MAX_NAME], find(name, detectors))
        return name[:MAX_NAME]

    def error(self, kind: str, message: str, arguments: Iterable[tuple[str, object]] = ()) -> str:
        """Where the message quotes one of the `arguments` that is named as a secret, that goes too."""
        secrets = {v for key, v in arguments if type(v) is str and len(v) > 3 and secret_name(str(key))}
        for secret in sorted(secrets, key=len, reverse=True) if self._detect else ():
            message = message.replace(secret, "[secret]").replace(repr(secret)[1:-1], "[secret]")
        shown = None if self.redaction.drop_query else self._scrub(message, MAX_VALUE)
        return f"{kind}: {shown}" if shown else kind

    def value(self, name: str, value: object) -> tuple[str | None, bool]:
        """An argument as JSON (None if withheld), and whether that tells its real value."""
        if value is None:
            return "null", True
        if type(value) is bool:
            return ("true" if value else "false"), True
        if self._detect and secret_name(name):
            return None, False
        if type(value) is int and -(10**9) < value < 10**9:
            return str(value), True
        if type(value) is float and math.isfinite(value):
            return repr(value), True
        try:
            copy = _Copy(self, strict=True)
            text = _to_json(copy.of(value, name))
        except Exception:
            return None, False
        return (text, copy.faithful) if len(text) <= MAX_VALUE else (None, False)

    def metadata(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        """What JSON cannot hold becomes null; entries past the bound are left out."""
        try:
            return _Copy(self, strict=False).mapping(mapping)
        except Exception:
            _health.count("redaction_failures")
            return {}

    def document(self, text: object, metadata: object) -> dict[str, Any] | None:
        """As much of a document as was asked for."""
        document: dict[str, Any] = {}
        if self.redaction.snippets and isinstance(text, str):
            document["text"] = self._scrub(text, self.redaction.snippets)
        if self.redaction.metadata and isinstance(metadata, Mapping):
            document["metadata"] = self.metadata(metadata)
        return {key: value for key, value in document.items() if value} or None

    def identifier(self, id: str) -> str:
        """A function of the string alone, so that judgments and feedback can be treated alike."""
        return self.hashed(id) if self._keyed or self._sensitive(id) else id

    def ids(self, ids: list[str], known: dict[str, str] | None = None) -> list[str]:
        """`identifier` of each. The very same list if none changes.

        `known` has those that were worked out before, and gets the others, so that one search hashes an id once.
        """
        if not ids or (not self._keyed and self._all_plain(ids)):
            return ids
        known = {} if known is None else known
        new = filterfalse(known.__contains__, ids)
        if self._keyed:
            self._hash(new, known)
        else:
            for id in new:
                known[id] = self.identifier(id)
        safe = list(map(known.__getitem__, ids))
        return ids if safe == ids else safe

    def hashed(self, id: str) -> str:
        found: dict[str, str] = {}
        self._hash([id], found)
        return found[id]

    def _hash(self, ids: Iterable[str], into: dict[str, str]) -> None:
        """An id that is hashed already stays, so that one read from the store can be given back."""
        fresh = self._hasher.copy
        for id in ids:
            if "hash:" in id and _HASH.fullmatch(id):
                into[id] = id
                continue
            hasher = fresh()
            try:
                hasher.update(id.encode())
            except UnicodeEncodeError:
                hasher.update(id.encode("utf-8", "surrogatepass"))
            into[id] = "hash:" + hasher.hexdigest()

    def _sensitive(self, id: str) -> bool:
        if "\n" in id or len(id) > MAX_ID or (not id.isascii() and _SURROGATE.search(id)):
            return True
        if not self._detect:
            return False
        if (self._hash_passages and is_passage(id)) or _has_record(id):
            return True
        detectors = text_detectors(id) if _is_short_text(id) else id_detectors(id)
        return bool(detectors and find(id, detectors))

    def _all_plain(self, ids: list[str]) -> bool:
        """True only if no id is `_sensitive`, at the price of a few passes over them all."""
        joined, longest = "\n".join(ids), max(set(map(len, ids)))
        try:
            encoded = joined.encode()
        except UnicodeEncodeError:
            return False
        if longest < _SHORTEST_SECRET:
            marks = encoded.translate(None, _WORD_BYTES)
            if b"--" not in marks and len(marks) - marks.count(b"-") < len(ids):
                return True
        if longest > MAX_ID:
            return False
        breaks = encoded.translate(*_BREAKS)
        if breaks.count(b"\n") >= len(ids) or _has_record(joined):
            return False
        if self._hash_passages and (
            b" " * (PASSAGE_WORDS - 1) in breaks
            or (not joined.isascii() and any(map(is_passage, filterfalse(str.isascii, ids))))
        ):
            return False
        if b" " in breaks or not joined.isascii():
            suspects = set(ids) if b" " in breaks else filterfalse(str.isascii, ids)
            texts = "\n".join(filter(_is_short_text, suspects))
            if _may_find(texts, text_detectors(texts)):
                return False
        return not _may_find(joined, id_detectors(joined))

    def _scrub(self, text: str, limit: int, name: str = "") -> str | None:
        try:
            # The user's own redaction sees the whole text: only they know how long their secrets are.
            if self.redaction.function is not None:
                returned = self.redaction.function(text)
                if returned is None:
                    return None
                text = returned
            for pattern in self._patterns:
                text = pattern.sub(_redacted, text)
            # A plain string even for a subclass, which could carry anything.
            window = str.__str__(text)[: limit + _OVERHANG]
        except Exception:
            _health.count("redaction_failures")
            return None
        if not window.isascii():
            window = _SURROGATE.sub("\ufffd", window)
        kept = window[:limit]
        if self._detect and (detectors := text_detectors(window)):
            kept = _replace(kept, find(window, detectors, name))
        return kept if len(window) <= limit >= len(kept) else kept[: limit - 1] + "…"


def _redacted(match: re.Match[str]) -> str:
    return "[redacted]" if match[0] else ""


def _replace(text: str, findings: list[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, end, label in findings:
        if done <= start < len(text):
            pieces += [text[done:start], f"[{label}]"]
        if start < len(text):
            done = max(done, end)
    return "".join([*pieces, text[done:]])


class _Copy:
    """Makes one redacted, JSON-safe copy. A strict copy is of an argument: it is whole, or it is withheld."""

    def __init__(self, redactor: Redactor, *, strict: bool) -> None:
        self._redactor = redactor
        self._strict = strict
        self._room = MAX_ITEMS
        self.faithful = True

    def of(self, value: Any, name: str) -> Any:
        self._room -= 1
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return self._string(value, name)
        if isinstance(value, int) and value.bit_length() <= 256:
            # A card or a phone number may be passed as a number.
            digits = str(int(value))
            safe = digits if len(digits) < 10 else self._scrubbed(digits, MAX_VALUE, name)
            return int(value) if safe == digits else safe
        if isinstance(value, float) and (self._strict or math.isfinite(value)):
            return float(value)
        if isinstance(value, Mapping):
            return self.mapping(value)
        if isinstance(value, list | tuple):
            if len(value) == 2 and self._names_secret(value[0]):  # Headers come as pairs too.
                value, self.faithful = (value[0], "[secret]"), False
            if len(value) <= MAX_ITEMS:
                return [self.of(item, name) for item in value if self._has_room()]
        return self._lost()

    def mapping(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        copy = {}
        for key, value in islice(mapping.items(), MAX_ITEMS + 1):
            if not self._has_room():
                break
            if not isinstance(key, str):
                self.faithful = False
            name = self._scrubbed(str(key), MAX_NAME) if isinstance(key, str | int) else self._lost()
            if name is None:
                continue
            if value is not None and self._names_secret(name):
                self._room -= 1
                copy[name], self.faithful = "[secret]", False
            else:
                copy[name] = self.of(value, name)
        return copy

    def _names_secret(self, name: object) -> bool:
        return self._redactor._detect and isinstance(name, str) and len(name) <= MAX_NAME and secret_name(name)

    def _string(self, text: str, name: str) -> str | None:
        if self._strict and (len(text) > MAX_VALUE or self._redactor.redaction.drop_query):
            raise _Withheld
        return self._scrubbed(text, MAX_VALUE, name)

    def _scrubbed(self, text: str, limit: int, name: str = "") -> str | None:
        safe = self._redactor._scrub(text, limit, name)
        if safe != text:
            self.faithful = False
        return self._lost() if safe is None else safe

    def _has_room(self) -> bool:
        return self._room > 0 or bool(self._lost())

    def _lost(self) -> Any:
        if self._strict:
            raise _Withheld
        return None
