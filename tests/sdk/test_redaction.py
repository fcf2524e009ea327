import base64
import json
import logging
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import ranktrace as rt
from ranktrace._errors import InputError
from ranktrace._redaction import MAX_TEXT, Redaction, Redactor, is_passage
from ranktrace_collector import open_store
from ranktrace_collector.store.interface import Selection
from tests.sdk.delivery_support import fresh_sdk, spooled  # noqa: F401
from tests.support import labelled

default = Redactor()
# Put together here, so that secret scanners pass over this file.
RANDOM = "Zq81xLm4Tv7Kd02Rb9Wc"
KEY = "sk-" + RANDOM
DIGEST = "3cb7c2c9a1f04e5d8b6a7c2c9a1f04e5"
PASSAGE = "The mitochondria is the powerhouse of the cell."
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@pytest.mark.parametrize(
    "secret, label",
    [
        *((email, "email") for email in ("ann.lee+x@mail.example.co.uk", "иван@почта.рф", "ann%40example.com")),
        *((card, "card") for card in ("4111 1111 1111 1111", "5500-0000-0000-0004", "4111111111111111")),
        ("3782 822463 10005", "card"),
        *((phone, "phone") for phone in ("+1 (415) 555-0132", "+442079460958", "(415) 555-0132", "415.555.0132")),
        *((phone, "phone") for phone in ("4155550132", "020 7946 0958", "06 12 34 56 78", "07700900123")),
        *((prefix + RANDOM, "secret") for prefix in ("sk-", "sk-ant-api03-", "sk_live_", "ghp_", "hf_", "xoxb-12-")),
        ("AKIA" + "IOSFODNN7EXAMPLE", "secret"),
        (f"eyJhbGciOiJIUzI1NiJ9.{RANDOM}.{RANDOM}", "secret"),
        (RANDOM * 2, "secret"),
        *((prefix + RANDOM, "secret") for prefix in ("SG.", "shpat_", "hvs.", "GOCSPX-", "whsec_", "glrt-")),
        *((key, "secret") for key in (DIGEST, DIGEST.upper() * 2, f"0x{DIGEST}12345678", "dapi" + DIGEST)),
        ("wJalrXUtnFEMI/K7MDENG/" + "bPxRfiCYEXAMPLEKEY", "secret"),
        *((iban, "iban") for iban in ("GB82 WEST 1234 5698 7654 32", "NL91ABNA0417164300", "NO93 8601 1117 947")),
        *((iban, "iban") for iban in ("FR14 2004 1010 0505 0001 3M02 606", "gb82west12345698765432")),
        *((id, "national-id") for id in ("536-90-4399", "536 90 4399", "912-70-1234", "AB 12 34 56 C", "12345678Z")),
        *((id, "national-id") for id in ("X1234567L", "RSSMRA85T10A562S", "131052-308T", "S1234567D")),
        *((id, "national-id") for id in ("900101-1234567", "111.444.777-35", "11010519491231002X")),
        *((ip, "ip") for ip in ("198.51.100.7", "10.0.0.1", "2001:db8::8a2e:370:7334", "fe80::1")),
        ("2001:0DB8:85A3:0000:0000:8A2E:0370:7334", "ip"),
        *((mac, "mac") for mac in ("00:1a:2b:3c:4d:5e", "00-1A-2B-3C-4D-5E")),
        ("-----BEGIN RSA PRIVATE" + " KEY-----\nMIIB\nabc\n-----END RSA PRIVATE KEY-----", "secret"),
    ],
)
def test_what_is_recognised(secret, label):
    assert default.text(f"about {secret}, please") == f"about [{label}], please"
    assert default.text(secret) == f"[{label}]"


@pytest.mark.parametrize(
    "text, expected",
    [
        ("Authorization: Bearer abc.def", "Authorization: Bearer [secret]"),
        ("use BEARER t0ken-value now", "use BEARER [secret] now"),
        ("Authorization: Basic YTpi", "Authorization: Basic [secret]"),
        ("GET /a?API_KEY=abc&page=2", "GET /a?API_KEY=[secret]&page=2"),
        ("{'password': 'two words', 'k': 3}", "{'password': [secret], 'k': 3}"),
        ('{"token": "abc"}', '{"token": [secret]}'),
        ("my password is hunter2", "my password is [secret]"),
        ("redis://:p@ss@cache:6379/0", "redis://[secret]@cache:6379/0"),
        ("mysql://app:a/b+c@db/x, amqp://app:12/c@mq", "mysql://[secret]@db/x, amqp://[secret]@mq"),
        ("AccountName=a;AccountKey=abc/d==", "AccountName=a;AccountKey=[secret]"),
        ("/a?key=k3j4h5g6f7&hmac=ab12&page=2", "/a?key=[secret]&hmac=[secret]&page=2"),
        ("hooks.slack.com/services/" + "T0000/B0000/abcdefghij", "hooks.slack.com/services/[secret]"),
        ("at 198.51.100.7:8080 or [2001:db8::1]:443.", "at [ip]:8080 or [[ip]]:443."),
        ("SSN 536904399, passport no. C03005988", "SSN [number], passport no. [number]"),
        ("account number: 12345678, PIN is 4821", "account number: [number], PIN is [secret]"),
        ("in 2024 4111 1111 1111 1111 12/29", "in 2024 [card] 12/29"),
        ("卡号4111111111111111请查", "卡号[card]请查"),
        ("lone \ud800 half", "lone \ufffd half"),
    ],
)
def test_secrets_in_context(text, expected):
    assert default.text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "what is ndcg@10 in react@18.2.0",
        "bearer bonds and bearer certificates",
        "The Secret: Dare to Dream",
        "how do I reset my password? my password is expired",
        "Unexpected token: identifier with max_tokens=100",
        "sk-learn-tutorial-part-1 and task-management-for-beginners",
        "2019 2020 2021 2022, 1990-1995, 2024-01-15 10:30:00, 1,000,000 or 0.4111111111111111",
        "order 4111111111111112 at 1700000000",
        "version 10.2.14.1, v2.10.0.3, 1.2.3.4, Chrome 120.0.6099.109, numpy==1.26.4.10, EC 3.4.21.4, 1.3.6.1.4.1.311",
        "listen on 127.0.0.1 or 0.0.0.0 with mask 255.255.255.0",
        "ISBN 978-3-16-148410-0, 0-306-40615-2, 9780306406157 and ISBN 3540246695",
        "10.1038/s41586-020-2649-2, 10.1186/1471-2105-10-421, 10.1145/3404835.3463238 and arXiv:2104.08663v4",
        "SKU AB-1234-XL, B08N5WRWNW, CVE-2021-44228, CAS 7732-18-5, 31.12.2024 and NHS 2019-2020",
        "BRCA1, NM_007294.4, ENSG00000012048, rs80357906, chr17:43044295-43125483 and " + "GATTACA" * 8,
        "std::vector, x[100::2], Face::add, sorted(key=len), ?key=title and https://example.com:8080/@ann",
        "src/main/java/org/apache/Lucene/IndexWriterConfig and GSM123456_H3K27ac_ChIP-seq_HeLa_S3_Rep1",
        "commit 3cb7c2c9a1f04e5d8b6a7c2c9a1f04e5d8b6a7c2 of 123e4567-e89b-12d3-a456-426614174000",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert default.text(text) == text


def test_real_queries_are_left_alone():
    lines = [line for name in ("scifact", "hotpotqa") for line in (labelled(name) / "queries.jsonl").open()]
    texts = [json.loads(line)["text"] for line in lines]
    assert len(texts) > 2000
    assert [text for text in texts if default.text(text) != text] == []


def test_real_ids_and_short_titles_are_left_alone():
    documents = [
        json.loads(line) for name in ("scifact", "hotpotqa") for line in (labelled(name) / "corpus.jsonl").open()
    ]
    ids = [id for document in documents for id in (document["_id"], document["title"]) if len(id.split()) < 6]
    assert len(ids) > 10_000
    assert [id for id in ids if default.identifier(id) != id] == []


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.b16encode])
def test_random_keys_are_recognised(encode):
    draw = random.Random(0)
    keys = [encode(draw.randbytes(30)).decode() for _ in range(1000)]
    assert sum(default.text(f"why {key} fails") == "why [secret] fails" for key in keys) >= 990


def test_a_digest_or_a_version_is_kept_under_a_name_that_says_so():
    kept = {"corpus": DIGEST, "model": f"org/name@{DIGEST}", "index": "10.2.14.1", "docIds": [DIGEST]}
    assert default.metadata(kept) == kept
    assert default.value("commit", DIGEST) == (f'"{DIGEST}"', True)
    assert default.metadata({"valid": DIGEST, "user_id": "10.2.14.1"}) == {"valid": "[secret]", "user_id": "[ip]"}


def test_passages_in_any_script():
    passages = [PASSAGE.replace(" ", space) for space in " \t\n\xa0\u3000\u200b"]
    passages += ["大阪支社は三月に閉鎖される。", "สำนักงานจะปิดทำการในวันที่สามมีนาคม", "𠀀" * 20]
    assert all(map(is_passage, passages))
    assert not any(map(is_passage, ["", "The Lord of the Rings", "中华人民共和国国务院", "x" * 5000]))


@pytest.mark.parametrize("secret", ["ann.lee@example.com", "4111 1111 1111 1111", KEY])
def test_a_secret_that_straddles_the_cut_does_not_show(secret):
    for shown in range(len(secret) + 2):
        text = default.text("z" * (MAX_TEXT - shown - 1) + f" {secret} " + "z" * 10_000)
        assert len(text) <= MAX_TEXT and text.endswith("…")
        assert text.lstrip("z").strip(" z…")[:1] in ("", "[")


@seeded
@given(st.text(st.characters() | st.sampled_from("\ud800@.= 4")))
def test_any_text_comes_out_encodable(text):
    default.text(text).encode()
    json.dumps(default.metadata({text: [text]}), ensure_ascii=False).encode()
    assert b"\n" not in default.identifier(text).encode()


def test_patterns_and_a_function():
    redactor = Redactor(Redaction(patterns=[r"EMP-\d+", "x*"], function=lambda text: text.replace("Ann", "[name]")))
    assert redactor.text("Ann EMP-42 a@b.co") == "[name] [redacted] [email]"
    assert redactor.value("who", ["EMP-1"]) == ('["[redacted]"]', False)
    assert Redactor(Redaction(patterns="ab")).text("a ab") == "a [redacted]"


@pytest.mark.parametrize("function", [lambda text: 1 / 0, lambda text: None, lambda text: 5])
def test_a_redactor_that_fails_drops_the_field(function):
    redactor = Redactor(Redaction(function=function, snippets=10, metadata=True))
    assert redactor.text("raw") is None
    assert redactor.value("name", "raw") == (None, False)
    assert redactor.error("KeyError", "raw") == "KeyError"
    assert redactor.document("raw", {"a": "raw"}) is None


def test_dropping_the_query_drops_all_free_text():
    redactor = Redactor(Redaction(drop_query=True))
    assert (redactor.text("q"), redactor.error("ValueError", "q")) == (None, "ValueError")
    assert redactor.value("terms", ["q"]) == (None, False)
    assert redactor.value("k", 10) == ("10", True)


def test_errors():
    assert default.error("ValueError", f"bad key {KEY}") == "ValueError: bad key [secret]"
    assert default.error("TimeoutError", "") == "TimeoutError"


def test_names_are_judged_by_whole_words():
    secret = "password db_passwd api_key apiKey X-API-Key OPENAI_API_KEY token access_token client_secret auth cookies"
    secret += " social_security_number customerSSN iban passport_no tax_id date_of_birth client_ip account_number"
    plain = "k key sort_key max_tokens tokenizer token_budget eos_token author passages bypass first_pass secretary"
    plain += " zip page_number account_id"
    assert {default.value(name, "v") for name in secret.split()} == {(None, False)}
    assert {default.value(name, "v") for name in plain.split()} == {('"v"', True)}


def test_values():
    for value in (None, True, 0, 10**12, 0.1, float("inf"), "é", [1, 0.5], {"year": {"gte": 2020}}):
        text, faithful = default.value("x", value)
        assert faithful and json.loads(text) == value
    assert default.value("x", {"headers": {"Authorization": "v"}}) == (
        '{"headers":{"Authorization":"[secret]"}}',
        False,
    )
    assert default.value("x", {"ann@example.com": 1}) == ('{"[email]":1}', False)
    assert default.value("x", 4111111111111111) == ('"[card]"', False)
    assert default.value("x", {1: 2}) == ('{"1":2}', False)
    loop = []
    loop.append(loop)
    for value in (object(), b"raw", "x" * 10**6, [0] * 10**6, dict.fromkeys(range(100)), loop, 10**5000):
        assert default.value("x", value) == (None, False)


def test_metadata_is_bounded_and_json():
    loop = {}
    loop["self"] = loop
    found = default.metadata({"user": "a@b.co", "token": "t", "nan": float("nan"), "object": object(), 3: (1,)})
    assert found == {"user": "[email]", "token": "[secret]", "nan": None, "object": None, "3": [1]}
    for large in (loop, {f"k{n}": "v" * 5000 for n in range(1000)}):
        assert 0 < len(json.dumps(default.metadata(large))) < 70_000


def test_documents_only_on_request():
    assert not default.wants_documents and default.document("text", {"a": 1}) is None
    assert Redactor(Redaction(snippets=12)).document("by ann@example.com", {"a": 1}) == {"text": "by [email]…"}
    assert Redactor(Redaction(metadata=True)).document("text", {"a": 1}) == {"metadata": {"a": 1}}


PLAIN_IDS = [
    "docs/logo@2x.png",
    *("session-guide", "0001", "4111111111111111", "", "Albert Einstein", "Müller (band)", "東京", "api_key_rotation"),
    *("https://example.com/a?page=2#token", "123e4567-e89b-12d3-a456-426614174000", RANDOM * 2, "left-pad@1.3.0"),
    *(DIGEST, f"docs/{DIGEST}.pdf", f"文書/{DIGEST}", "4155550132", "1.22.3.4", "My Files/Q3 report.pdf", "[REC] 2"),
    *("{123e4567-e89b-12d3-a456-426614174000}", "http://10.0.0.1:80/a?key=title", "Paris, Texas", "a|b|3", "doc:12"),
]
SENSITIVE_IDS = [
    *(PASSAGE, "線粒体は細胞のエネルギーを生み出す重要な小器官である", "a\nb", "\ud800", "x" * 5000),
    *("inbox/ann@example.com/7", KEY, "https://example.com/a?sig=abc", "s3://me:pw@bucket", f"Bearer {RANDOM}"),
    *("Visa 4111111111111111", "卡号4111111111111111", "db password: hunter2", "password:hunter2", f"key {DIGEST}"),
    *("536-90-4399", "NL91ABNA0417164300", "4111-1111-1111-1111", "call\xa04155550132", "/a?key=k3j4h5g6f7"),
    *('{"pay":1}', "{'pay': 1}", '["Ann",1]', "<p>Ann</p>", "Row(pay=1)", "name=Ann;pay=1", "Ann,Lee,1", "Ann\t1"),
    *(PASSAGE.replace(" ", "\xa0"), PASSAGE.replace(" ", "\r")),
]


def test_ids():
    assert default.ids(PLAIN_IDS) is PLAIN_IDS
    hashed = default.ids(SENSITIVE_IDS)
    assert all(id.startswith("hash:") for id in hashed) and len(set(hashed)) == len(hashed)
    assert Redactor(Redaction(hash_passages=False)).ids([PASSAGE, KEY]) == [PASSAGE, default.identifier(KEY)]


def test_hashes_never_change():
    """Stored traces are joined to later judgments and feedback by these."""
    assert default.identifier("x y z a b c d") == "hash:8e6fb05512972d90cea6"
    assert Redactor(Redaction(id_key="k")).identifier("doc-1") == "hash:4afcb5dab4b0dd0ecbd7"


@pytest.mark.parametrize("redactor", [default, Redactor(Redaction(id_key="k"))])
def test_a_stored_id_is_not_hashed_again(redactor):
    stored = redactor.ids([*PLAIN_IDS, *SENSITIVE_IDS])
    assert redactor.ids(stored) == [redactor.identifier(id) for id in stored] == stored
    assert redactor.identifier(f"hash:{PASSAGE}") != f"hash:{PASSAGE}"


def test_a_key_hashes_every_id_its_own_way():
    one, other = (Redactor(Redaction(id_key=key)).ids(PLAIN_IDS) for key in ("first-key", b"x" * 100))
    assert len({*one, *other, *PLAIN_IDS}) == 3 * len(PLAIN_IDS)
    assert "first-key" not in repr(Redaction(id_key="first-key"))


@seeded
@given(
    st.lists(
        st.lists(st.sampled_from([*PLAIN_IDS, *SENSITIVE_IDS, *" @=.:", "a b c", "sk-"]), max_size=3).map("".join)
    ),
    st.sampled_from([default, Redactor(Redaction(hash_passages=False)), Redactor(detect=False)]),
)
def test_the_check_of_a_whole_list_agrees_with_each_id(ids, redactor):
    assert redactor.ids(ids) == [redactor.identifier(id) for id in ids]


@pytest.mark.parametrize(
    "id", ["536-90-4399", "NO9386011117947", "a@b.co", "pwd:hunter2", "a b c d e f", "a\nb", "a\tb", '{"a":1}']
)
def test_the_shortest_sensitive_ids_are_found_among_short_plain_ones(id):
    assert default.ids(["doc-1", id, "d_2"]) == ["doc-1", default.hashed(id), "d_2"]


@pytest.mark.parametrize("options", [{"patterns": ["("]}, {"function": 1}, {"id_key": ""}, {"snippets": True}])
def test_bad_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Redaction(**options)


@pytest.mark.parametrize("redact", [Redaction(snippets=200, metadata=True), False])
def test_a_secret_is_in_no_exported_logged_or_stored_byte(redact, caplog):
    caplog.set_level(logging.DEBUG)
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    rt.configure(db="t.duckdb", redact=redact, tracer_provider=provider)

    @rt.operator("rewrite")
    def expand(query):
        return f"{query} or rewrite@example.com"

    @rt.operator("retrieve")
    def lane(query, api_key, filters):
        hit = {"id": "session-guide", "text": "by text@example.com", "metadata": {"password": "in-metadata"}}
        return [hit, {"id": PASSAGE}]

    @rt.operator("rerank")
    def rerank(hits):
        raise RuntimeError("401 for error@example.com")

    @rt.pipeline
    def search(query):
        return rerank(lane(expand(query), "in-argument", {"owner": "filter@example.com"}))

    with pytest.raises(RuntimeError, match="error@"):
        search("refund 4111 1111 1111 1111")
    rt.feedback("0" * 32, PASSAGE)
    assert rt.flush()
    exported = b"".join(spooled()) + "".join(span.to_json() for span in spans.get_finished_spans()).encode()
    with open_store("t.duckdb") as store:
        stored = repr(list(store.traces(Selection()))).encode()
    stored += b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()) + caplog.text.encode()
    secrets = ["4111 1111", "rewrite@", "in-argument", "filter@", "error@", "powerhouse"]
    for content in (exported, stored):
        assert b"session-guide" in content
        # With redaction off they all show, so this test does see every place.
        assert [secret for secret in secrets if secret.encode() in content] == ([] if redact else secrets)
        assert b"text@" not in content and b"in-metadata" not in content
        assert (b"by [email]" in content) == bool(redact)


@pytest.mark.parametrize("command", ["curl -u admin:hunter2 host", "mysql --password hunter2"])
def test_a_password_on_a_command_line(command):
    assert default.text(command) == command.replace("hunter2", "[secret]")
