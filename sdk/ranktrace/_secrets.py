"""Finding credentials and personal data in text.

Every pattern takes time linear in the text: a repeat is bounded, or begins only where its run of characters begins, or
consumes what it scanned. Python's regular expressions are slow to say no, so each runs only once a cheap hint is seen.
"""

from __future__ import annotations

import ipaddress
import re
import string
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple


class Detector(NamedTuple):
    label: str
    pattern: re.Pattern[str]
    """Its first group is what gets replaced."""
    confirm: Callable[[str], object] | None = None
    unless: re.Pattern[str] | None = None
    """Words that make it something else, if they come just before it or name the value that it is in."""


def _after(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:(?<![a-z])|(?-i:(?=[A-Z])))(?:{words})(?: is)?[\W_]{{0,4}}$", re.IGNORECASE)


def _luhn(number: str) -> bool:
    digits = [int(character) for character in reversed(number) if character.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _iban(number: str) -> bool:
    """A short word in capitals after one looks like its last group, so it is tried without that too."""
    forms = [form.replace(" ", "") for form in (number, number.rpartition(" ")[0])]
    return any(int("".join(str(int(c, 36)) for c in n[4:] + n[:4])) % 97 == 1 for n in forms if len(n) >= 15)


def _spanish_id(number: str) -> bool:
    digits = number[:-1].translate(str.maketrans("XYZ", "012", "-"))
    return "TRWAGMYFPDXBNJZSQVHLCKE"[int(digits) % 23] == number[-1]


def _chinese_id(number: str) -> bool:
    digits = [10 if character in "xX" else int(character) for character in reversed(number)]
    return sum(digit << place for place, digit in enumerate(digits)) % 11 == 1


def _ip_address(text: str) -> bool:
    """Four single digits are more often a version or a section. A loopback address or a netmask is nobody's."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or re.fullmatch(r"\d(\.\d){3}|(0|255)\..*", text))


def _random_looking(key: str) -> bool:
    """Tells `sk-4eC39HqLyjWDarjt` from `sk-learn-tutorial-part-1`."""
    parts = re.split(r"[-_./]", key)
    return any(len(part) >= 16 or (len(part) >= 8 and not (part.isalpha() and part.islower())) for part in parts)


def _letters_and_digits(run: str) -> bool:
    """Leaves gene sequences and long class names alone."""
    return 3 <= sum(map(str.isdigit, run)) < len(run)


def _base64(run: str) -> bool:
    """Random characters change class often and spell few words. Paths and names in code do neither."""
    return (
        min(sum(map(str.isupper, run)), sum(map(str.islower, run))) >= 0.15 * len(run)
        and sum(map(run.count, "+/_-")) < 0.15 * len(run)
        and len(re.findall(r"[A-Z]+|[a-z]+|\d+", run)) >= 0.35 * len(run)
        and sum(map(len, re.findall(r"[A-Z]?[a-z]{3,}", run))) < 0.6 * len(run)
    )


_KEY_PREFIXES = (
    *("sk-", "sk_", "gsk_", "pcsk_", "xai-", "pplx-", "tvly-", "hf_", "r8_", "lsv2_", "nvapi-"),  # models and search
    *("ghp_", "gho_", "ghs_", "ghu_", "ghr_", "github_pat_", "glpat-", "glptt-", "glrt-", "gldt-", "gloas-"),
    *("npm_", "pypi-AgE", "rubygems_", "dckr_pat_", "ATATT3", "lin_api_", "ntn_", "PMAK-", "sntrys_", "sntryu_"),
    *("AKIA", "ASIA", "AIza", "ya29.", "GOCSPX-", "dop_v1_", "doo_v1_", "hvs.", "hvb.", "dp.pt.", "glsa_", "sbp_"),
    *("rk_live_", "rk_test_", "whsec_", "shpat_", "shpss_", "shpca_", "sq0atp-", "sq0csp-"),  # payments
    *("xoxb-", "xoxp-", "xoxa-", "xoxr-", "xoxs-", "xoxe-", "xapp-", "SG.", "xkeysib-"),  # messages
    *("AGE-SECRET-KEY-", "eyJ"),
)
_PASSWORD = r"pass(?:word|wd|phrase|code)|(?:api|access|account|secret|private)[ _-]?key|[_-](?:token|secret)"
_AMBIGUOUS = r"secret|token|authorization|credentials?|cookie|pwd"
_VALUE = r"""(?:(?:bearer|basic|token) )?("[^"]+"?|'[^']+'?|[^\s&]+)"""
_ASSIGNED_NAMES = (
    *("password", "passwd", "passphrase", "pwd", "secret", "token", "sig", "signature", "hmac", "credential", "jwt"),
    *("_key", "-key", "apikey", "accountkey", "accesskey", "secretkey", "authkey", "sessionid", "sessid", "ssn"),
)
_REVISION = r"rev|revision|version|corpus|index|model"
_START, _END = r"(?<![0-9A-Za-z])(?<!\d[.-])", r"(?![0-9A-Za-z]|[.-]\d)"


def _preceded(*names: str) -> str:
    """For a pattern that begins with its rarest character, so that a hundred URLs are passed over quickly."""
    return f"(?i:{'|'.join(f'(?<={name})' for name in names)})"


# `icon@2x.png` is a picture.
_EMAIL = Detector("email", re.compile(r"(?<![\w.+%-])([\w.+%-]+(?:@|%40)(?!\dx\.)[\w.-]+\.[^\W\d_]{2,})"))
# A password may hold a slash, but `https://host:8080/@ann` has a port and a path.
_URL_PASSWORD = Detector(
    "secret",
    re.compile(
        r"://(?!\[)((?:(?<!http://)(?<!https://)|(?![^\s/:@]*:\d{1,5}/))[^\s/:@]*:\S{1,128}|[^\s/:@]*:[^\s/]+)@"
    ),
)
_WEBHOOK = Detector(
    "secret",
    re.compile(
        r"(?:hooks\.slack\.com/[a-z]{1,12}|discord(?:app)?\.com/api/webhooks|webhook\.office\.com|api\.telegram\.org)"
        r"/([\w/@:-]{20,})"
    ),
)
_KEY = Detector(
    "secret",
    re.compile(rf"(?<![A-Za-z0-9])((?:{'|'.join(map(re.escape, _KEY_PREFIXES))})[\w.-]{{15,}}[\w-])", re.ASCII),
    _random_looking,
)
_BEARER = Detector(
    "secret",
    re.compile(r"\bbearer(?:\s{1,4}|%20)([\w.~+/=-]{5,}[\w=])", re.IGNORECASE),
    lambda token: len(token) >= 16 or not token.isalpha(),
)
_PRIVATE_KEY = Detector(
    "secret", re.compile(r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(?:-----END [A-Z ]{0,40}-----|\Z))", re.DOTALL)
)
_URL_PARAMETER = Detector("secret", re.compile(f"={_preceded(*(f'{n}=' for n in _ASSIGNED_NAMES))}(?i:{_VALUE})"))
# These names have everyday uses too, as in `sorted(key=len)`.
_URL_KEY = Detector(
    "secret",
    re.compile(
        rf"=(?:{_preceded(*(f'[^a-z]{n}=' for n in ('key', 'auth', 'pass', 'session', 'sid')), '^key=')}"
        r"|(?<=[?&]code=)(?=[\w%/.-]{20}))([^\s&;]+)"
    ),
    _random_looking,
)
_UNSPACED_PASSWORD = Detector("secret", re.compile(rf":{_preceded('password:', 'passwd:', 'pwd:', 'ssn:')}([^\s/]+)"))
# "The Secret: Dare to Dream" is a title, so an everyday word needs quotes or an equals sign, or a scheme to follow.
_ASSIGNMENT = Detector(
    "secret",
    re.compile(
        rf"""(?:(?:{_PASSWORD})["']? ?[:=]|(?:{_AMBIGUOUS})(?:["'] ?:| ?=|:(?= ?(?:bearer|basic|token) )))"""
        rf"\s{{0,4}}{_VALUE}",
        re.IGNORECASE,
    ),
)
_MENTION = Detector(
    "secret",
    re.compile(rf"(?:{_PASSWORD}|{_AMBIGUOUS})(?::| is:?) ?(\S{{6,}})", re.IGNORECASE),
    re.compile(r"\d").search,
)
_FLAG = Detector(
    "secret", re.compile(r"(?:--(?:password|passwd|token|secret|api-key) |(?:-u|--user) [\w.@-]{1,64}:)(\S+)")
)
_PIN = Detector("secret", re.compile(r"\b(?:cv[vc]2?|pin(?: code| number)?)(?: is| ?[:=]) ?(\d{3,8})\b", re.IGNORECASE))
_LONG_RUN = re.compile(r"(?<![A-Za-z0-9])([A-Za-z0-9]{32,})")
_MIXED_KEY = Detector("secret", _LONG_RUN, lambda run: _letters_and_digits(run) and run.lower() != run != run.upper())
_HEX_KEY = Detector(
    "secret",
    _LONG_RUN,
    _letters_and_digits,
    _after(rf"{_REVISION}|commits?|sha-?\d*|md5|hash(?:es)?|digest|checksum|etag|snapshots|blob|(?:uu)?ids?"),
)
_BASE64_KEY = Detector("secret", re.compile(r"(?<![\w+/-])([\w+/-]{32,}={0,2})", re.ASCII), _base64)
# In a lookahead, so that a number which fails the check cannot hide a card that overlaps it.
_CARD = Detector(
    "card",
    re.compile(
        r"(?<!\d)(?<!\d\.)(?=2[2-7]|[3-6])"
        r"(?=(\d{4}(?:[ -]?\d{4}){3}(?:\d{3})?(?!\d)|\d{4}[ -]?\d{6}[ -]?\d{3,5}(?!\d)))"
    ),
    _luhn,
)
_PHONE = Detector(
    "phone",
    re.compile(
        r"(?<![0-9A-Za-z])(?<!\d\.)("
        r"\+\d(?:[ ().-]{0,2}\d){7,14}"  # international
        r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}|[2-9]\d\d[2-9]\d{6}"  # North American
        r"|\(?0[1-9]\d{0,3}\)?[ -]\d{3,4}[ -]?\d{3,4}|0[1-9](?:[ .]\d\d){4}|0[1-9]\d{9}"  # with a trunk prefix
        r")(?![0-9A-Za-z])"
    ),
    unless=_after(r"isbn(?:-?10)?|sku|10\.\d{4,5}/\S*"),
)
_IBAN = Detector(
    "iban",
    re.compile(
        r"(?<![0-9A-Za-z])([A-Za-z]{2}\d\d(?:[0-9A-Za-z]{11,30}|(?:[ ][0-9A-Z]{4}){2,7}(?:[ ][0-9A-Z]{1,3})?))"
        r"(?![0-9A-Za-z])"
    ),
    # In lower case and all hexadecimal, it is one digest in 97.
    lambda number: not re.fullmatch("[0-9a-f]+", number) and _iban(number),
)
_WHOLE_IBAN = _IBAN._replace(pattern=re.compile(r"(?m)^(?:(?i:iban)[:=])?([A-Z]{2}\d\d[0-9A-Z]{11,30})$"))
_WHOLE_CARD = _CARD._replace(pattern=re.compile(r"(?m)^(?:(?i:card)[:=])?([2-6]\d{3}(?:-\d{4}){3})$"))
_SSN = Detector("national-id", re.compile(rf"{_START}((?!000|666)\d{{3}}([ -])(?!00)\d\d\2(?!0000)\d{{4}}){_END}"))
_NATIONAL_IDS = [
    Detector("national-id", re.compile(f"{_START}({pattern}){_END}"), confirm)
    for pattern, confirm in (
        (
            r"[A-CEGHJ-PR-TW-Z]{2}(?: ?\d\d){3} ?[A-D]"  # United Kingdom
            r"|[A-Z]{6}\d\d[A-EHLMPRST]\d\d[A-Z]\d{3}[A-Z]"  # Italy
            r"|[0-3]\d[01]\d{3}[-+A]\d{3}[A-Y]"  # Finland
            r"|[STFG]\d{7}[A-Z]"  # Singapore
            r"|\d\d[01]\d[0-3]\d-[1-8]\d{6}"  # South Korea
            r"|\d{3}\.\d{3}\.\d{3}-\d\d",  # Brazil
            None,
        ),
        (r"[XYZ0-9]\d{7}-?[A-Z]", _spanish_id),
        (r"[1-8]\d{5}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dxX]", _chinese_id),
    )
]
_NAMED_NUMBER = Detector(
    "number",
    re.compile(
        r"\b(?:ssn|itin|social[ _]security|passport|driv(?:er'?s?|ing)[ _]licen[cs]e|national[ _](?:id|insurance)|nhs"
        r"|medicare|tax[ _](?:id|file)|tfn|aadhaa?r|pesel|bank[ _]account|sort[ _]code|iban"
        r"|(?:account|acct|routing|pan|dea|voter|id[ _]card)(?=[ _](?:number|no|#)))"
        r"(?:[ _](?:number|no\.?))?(?: is)?[ :=#]{1,3}"
        r"(?!\d{4}-\d{2,4}(?![\d-]))([a-z]{0,5}\d{1,20}(?:[ -]?\d){3,20}[a-z]{0,2})",
        re.IGNORECASE,
    ),
    lambda number: len(number) >= 6,
)
_IPV4 = Detector(
    "ip",
    re.compile(r"(?<![0-9A-Za-z])(?<![0-9A-Za-z]\.)(?<!==)(\d{1,3}(?:\.\d{1,3}){3})(?![0-9A-Za-z]|\.\d)"),
    _ip_address,
    _after(rf"{_REVISION}|v|ver|release|build|firmware|section|clause|chapter|(?-i:EC)"),
)
_IPV6 = Detector(
    "ip",
    re.compile(r"(?<![0-9a-z])([23f][0-9a-f]{3}(?:::?[0-9a-f]{1,4}){1,7}(?:::)?)(?![0-9a-z])", re.IGNORECASE),
    lambda text: any(map(str.isdigit, text)) and _ip_address(text),
)
_MAC = Detector(
    "mac",
    re.compile(r"(?<![0-9a-z-])([0-9a-f]{2}([:-])(?:[0-9a-f]{2}\2){4}[0-9a-f]{2})(?![0-9a-z-])", re.IGNORECASE),
    lambda text: ":" in text or not text.replace("-", "").isdigit(),
)

_CREDENTIAL_HINTS = (
    ("@", (_EMAIL, _URL_PASSWORD)),
    ("%40", (_EMAIL,)),
    ("=", (_URL_PARAMETER, _URL_KEY)),
    ("rer ", (_BEARER,)),
    ("-----BEGIN", (_PRIVATE_KEY,)),
    *((hint, (_UNSPACED_PASSWORD,)) for hint in ("word:", "WORD:", "wd:", "ssn:", "SSN:")),
)
_KEY_HINTS = (
    *((prefix, (_KEY,)) for prefix in _KEY_PREFIXES),
    *((hint, (_WEBHOOK,)) for hint in ("hook", "telegram.")),
)
_NAME_HINTS = ("pass", "pwd", "key", "token", "secret", "authorization", "credential", "cookie")
_NUMBER = re.compile(r"\d(?:(?:[ ().A-Z-]{0,2}\d){4}|\d{3}[A-Z])")
_HEX_GROUP = re.compile(r"[:-](?:[0-9A-Fa-f]{0,4}:|[0-9A-Fa-f]{2}-)")


def _classes(**members: str) -> bytes:
    """A table for `bytes.translate` that writes each character as its class, and any other as a space."""
    names = {ord(member): ord(name) for name, characters in members.items() for member in characters}
    return bytes(names.get(byte, ord(" ")) for byte in range(256))


_KEY_CHARACTERS = _classes(k=string.ascii_letters + string.digits + "+/_-.:@")
_DIGITS = _classes(d=string.digits, h="-", A=string.ascii_uppercase)


def _hinted(hints: Sequence[tuple[str, tuple[Detector, ...]]]) -> Callable[[str], list[Detector]]:
    # One character is found many times faster than a word, so a hint's last and first are looked for before it.
    by_ending = [
        (ending, [(hint[0], hint, detectors) for hint, detectors in hints if hint[-1] == ending])
        for ending in dict.fromkeys(hint[-1] for hint, _ in hints)
    ]

    def detectors_for(text: str) -> list[Detector]:
        found: list[Detector] = []
        for ending, group in by_ending:
            if ending in text:
                for first, hint, detectors in group:
                    if first in text and hint in text:
                        found += [detector for detector in detectors if detector not in found]
        return found

    return detectors_for


_credential_detectors, _key_detectors = _hinted(_CREDENTIAL_HINTS), _hinted(_KEY_HINTS)


def id_detectors(text: str) -> list[Detector]:
    """Those that could find something here, and that take no hash, UUID, number, path or URL for a secret."""
    found, encoded = _credential_detectors(text), text.encode(errors="replace")
    if b"k" * 19 in encoded.translate(_KEY_CHARACTERS):
        found += _key_detectors(text)
    digits = encoded.translate(_DIGITS)
    if b"dddhddhdddd" in digits:
        found.append(_SSN)
    if b"A" in digits and b"AAdd" in digits:
        found.append(_WHOLE_IBAN)
    if b"ddddhddddhddddhdddd" in digits:
        found.append(_WHOLE_CARD)
    return found


def text_detectors(text: str) -> list[Detector]:
    """All those that could find something in this free text."""
    found, lowered = _credential_detectors(text), text.lower()
    if b"k" * 19 in (runs := text.encode(errors="replace").translate(_KEY_CHARACTERS)):
        found += _key_detectors(text)
        if b"k" * 32 in runs:
            found += _MIXED_KEY, _HEX_KEY, _BASE64_KEY
    if " -" in text:
        found.append(_FLAG)
    if "bearer" in lowered:
        found.append(_BEARER)
    if ":" in text or "=" in text or " is" in lowered:
        if any(map(lowered.__contains__, _NAME_HINTS)):
            found += _ASSIGNMENT, _MENTION
        if "pin" in lowered or "cv" in lowered:
            found.append(_PIN)
    if (":" in text or "-" in text) and _HEX_GROUP.search(text):
        found += _IPV6, _MAC
    if _NUMBER.search(text):
        found += _IBAN, _CARD, _SSN, *_NATIONAL_IDS, _PHONE, _IPV4, _NAMED_NUMBER
    return found


def find(text: str, detectors: list[Detector], name: str = "") -> list[tuple[int, int, str]]:
    """Start, end and label of each finding, by start and then longest first. They may overlap.

    `name` is that of the argument or key which holds the text.
    """
    found = [
        (*match.span(1), label)
        for label, pattern, confirm, unless in detectors
        if not (name and unless and unless.search(name))
        for match in pattern.finditer(text)
        if confirm is None or confirm(match[1])
        if not (unless and unless.search(text, max(0, match.start(1) - 40), match.start(1)))
    ]
    return sorted(found, key=lambda finding: (finding[0], -finding[1]))


_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_NAME = re.compile(
    r"pass(?:word|wd|phrase|code)|apikey|(?:^|_)(?:"
    r"(?:pwd|secrets?|credentials?|creds|authorization|bearer|jwt|cookies?|cvv|cvc|dsn|hmac)(?:_|$)"
    r"|(?:ssns?|itin|iban|nino|aadhaa?r|pesel|social_security|national_insurance|drivers?_licen[cs]e)(?:_|$)"
    r"|(?:api|access|private|signing|encryption|license|subscription|account|master|auth|openai|app|client|session"
    r"|shared|ssh|admin|service)_keys?(?:_|$)"
    r"|(?:card|cc|account|acct|routing|passport|licen[cs]e|nhs|medicare|insurance|tax|tax_file|phone|mobile)"
    r"_(?:number|num|no)s?$"
    r"|(?:auth|pass|pin|pin_code|otp|totp|session_?id|credit_card|debit_card|security_code|connection_string|conn_str"
    r"|passport|bank_account|sort_code|(?:tax|taxpayer|national)_id|dob|date_of_birth|birth_?date|phone"
    r"|ip|ip_addr(?:ess)?|remote_addr|mac_address|mnemonic|seed_phrase)$"
    r")|(?<!max_)(?<!per_)(?<!eos_)(?<!bos_)(?<!pad_)(?<!sep_)(?<!cls_)(?<!unk_)(?<!mask_)(?<!stop_)token$"
)


@lru_cache(maxsize=4096)
def secret_name(name: str) -> bool:
    """By whole words, so that `max_tokens`, `sort_key`, `author` and `passages` are no secrets."""
    words = "_".join(_WORD.findall(name)).lower()
    return not words.endswith(("first_pass", "second_pass", "two_pass")) and _SECRET_NAME.search(words) is not None
