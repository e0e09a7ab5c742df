import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libos.errors import BadInput
from libos.network.scrubbing import Filter
from libos.network.secrets import NONE, Secrets, placeholders, problems

VALUE = 'k3y/with+odd"<chars>?é-0123456789'
SPECS = {"TOKEN": {"hosts": ["api.example.com", "127.0.0.1:8000", "http://old.example.com"]}}
HELD = placeholders(SPECS)["TOKEN"]


@pytest.fixture
def secrets(monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE)
    return Secrets(SPECS, None)


def test_placeholders_do_not_depend_on_values(secrets):
    assert secrets.env == {"TOKEN": HELD}
    assert secrets
    assert not NONE
    assert NONE.scrub(b"text") == NONE.filter().feed(b"text") == b"text"


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://api.example.com/x", True),
        ("http://api.example.com/x", False),
        ("https://api.example.com.evil.example/", False),
        ("https://sub.api.example.com/", False),
        ("http://127.0.0.1:8000/", True),
        ("http://127.0.0.1:8001/", False),
        ("http://old.example.com/", True),
    ],
)
def test_the_value_goes_only_to_its_hosts(secrets, url, sent):
    assert secrets.inject(url, f"Bearer {HELD}") == f"Bearer {VALUE if sent else HELD}".encode()


def test_the_value_goes_inside_basic_auth(secrets):
    def basic(password):
        return "Basic " + base64.b64encode(f"git:{password}".encode()).decode()

    assert secrets.inject("https://api.example.com/", basic(HELD)) == basic(VALUE).encode()
    for other in (basic("other"), "Basic !!", "Basic abcde"):
        assert secrets.inject("https://api.example.com/", other) == other.encode()


@pytest.mark.parametrize(
    "encoded",
    [
        VALUE,
        quote(VALUE),
        quote(VALUE, safe=""),
        json.dumps(VALUE)[1:-1],
        json.dumps(VALUE, ensure_ascii=False)[1:-1],
        json.dumps(VALUE)[1:-1].replace("/", "\\/"),
        VALUE.encode().hex(),
        base64.b64encode(VALUE.encode()).decode(),
    ],
)
def test_common_encodings_are_scrubbed(secrets, encoded):
    assert secrets.scrub(f"<{encoded}>".encode()) == f"<{HELD}>".encode()


@pytest.mark.parametrize("before", ["u", "us", "use"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_it_is_scrubbed_at_any_offset_in_base64(secrets, before, encode):
    left = secrets.scrub(encode(f"{before}{VALUE}!".encode())).split(HELD.encode())
    assert len(left) == 2
    assert len(b"".join(left)) <= 9


def test_a_stream_holds_back_only_a_possible_start(secrets):
    stream = secrets.filter()
    assert stream.feed(b"data: one\n\n") == b"data: one\n\n"
    assert stream.feed(b"a k3y/wi") == b"a "
    assert stream.feed(b"ld\n") == b"k3y/wild\n"
    assert stream.feed(b"k3y") == b""
    assert stream.flush() == b"k3y"


@given(st.lists(st.text("abc", max_size=7).map(str.encode), max_size=12))
def test_where_a_stream_is_cut_lets_no_secret_through(chunks):
    replacements = {b"abcab": b"1", b"abab": b"2", b"abc": b"3"}
    stream = Filter(replacements)
    out = b"".join(map(stream.feed, chunks)) + stream.flush()
    assert not any(secret in out for secret in replacements)
    for secret, mark in replacements.items():
        out = out.replace(mark, secret)
    assert out == b"".join(chunks)


def test_sources(tmp_path, monkeypatch):
    (tmp_path / "key").write_text("from-a-file\n")
    monkeypatch.setenv("OTHER", "from-a-variable")
    specs = {
        "A": {"file": "key", "hosts": "a.example"},
        "B": {"env": "OTHER", "hosts": "b.example"},
    }
    secrets = Secrets(specs, tmp_path)
    assert secrets.files == [tmp_path / "key"]
    assert secrets.scrub(b"from-a-file from-a-variable").decode().split() == [*secrets.env.values()]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "A has no value. Set the variable A"),
        ({"file": "no"}, "A has no"),
        ({"file": "two"}, "one line"),
    ],
)
def test_an_unusable_value_is_named(tmp_path, monkeypatch, source, message):
    monkeypatch.delenv("A", raising=False)
    (tmp_path / "two").write_text("one\ntwo")
    with pytest.raises(BadInput, match=message):
        Secrets({"A": {**source, "hosts": ["a.example"]}}, tmp_path)


def test_problems_are_located():
    specs = {
        "a-b": {"hosts": ["a.example"]},
        "B": {"host": "a.example"},
        "C": {"hosts": ["*"], "env": "C", "file": "c"},
        "D": "a.example",
        "E": {"hosts": ["a b"], "env": 1},
    }
    assert [".".join(where) for where, _ in problems(specs)] == [
        *("a-b", "B.host", "B.hosts", "C.file", "C.hosts", "D", "E.env", "E.hosts")
    ]
    assert problems(SPECS) == []
