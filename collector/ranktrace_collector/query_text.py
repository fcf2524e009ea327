"""Text that someone looks for in recorded queries, whatever its case, spacing, accents' form or redaction."""

from __future__ import annotations

import re
import unicodedata

from ranktrace.internal import MAX_TEXT, Redactor
from ranktrace_collector.store.selection import text

_SPACES = r"[\s\pZ\v\x1c-\x1f\x85]+"
"""What `str.split` splits at, in the syntax of DuckDB's regular expressions."""
_REDACTED = "[redacted]"
"""What a service's own patterns leave. They are not known here, so it may stand for anything."""


def _tidy(typed: str) -> str:
    return " ".join(unicodedata.normalize("NFC", typed).split())


class QueryText:
    """`matches` and `condition` ask the same, of a query in memory and of those in a store."""

    def __init__(self, typed: str) -> None:
        self.plain = _tidy(typed)[:MAX_TEXT]
        self.redacted = _tidy(Redactor().text(typed.strip()) or "")
        """As a service with the default redaction would have recorded it."""
        self._forms = list(dict.fromkeys([self.plain, self.redacted]))

    def matches(self, query: str) -> bool:
        stored = _tidy(query).casefold()
        if any(form.casefold() in stored for form in self._forms):
            return True
        parts = stored.split(_REDACTED)
        return len(parts) > 1 and any(map(str.isalnum, "".join(parts))) and _in_order(parts, self.redacted.casefold())

    @property
    def condition(self) -> str:
        """On the pipeline's span."""
        pattern = "|".join(_SPACES.join(map(re.escape, form.split(" "))) for form in self._forms)
        stored = f"trim(regexp_replace(lower(nfc_normalize(query)), '{_SPACES}', ' ', 'g'))"
        whole, parts = f"lower({text(self.redacted)})", f"string_split({stored}, '{_REDACTED}')"
        wildcards = f"replace(regexp_escape({stored}), regexp_escape('{_REDACTED}'), '.*')"
        # The last test compiles a pattern for each row, so the others go first. LIKE could take exponential time.
        return rf"""(regexp_matches(nfc_normalize(query), {text(pattern)}, 'i') OR CASE
            WHEN query IS NULL OR NOT contains(query, '{_REDACTED}') THEN false
            WHEN NOT (starts_with({whole}, {parts}[1]) AND ends_with({whole}, {parts}[-1])) THEN false
            WHEN NOT regexp_matches(replace(query, '{_REDACTED}', ''), '[\pL\pN]') THEN false
            ELSE regexp_full_match({whole}, {wildcards}) END)"""


def _in_order(parts: list[str], whole: str) -> bool:
    """Whether it is these parts, with any text between them."""
    first, *middle, last = parts
    at = len(first)
    for part in middle:
        if (found := whole.find(part, at)) < 0:
            return False
        at = found + len(part)
    return whole.startswith(first) and whole.endswith(last, at)
