import json
import time

import pytest
from pydantic import BaseModel, ConfigDict, Field

from libos import limits
from libos.documents import Document, read_text
from libos.errors import BadInput


class Budget(BaseModel):
    model_config = ConfigDict(extra="forbid")
    calls: int
    skip: str = Field("", alias="except")


class Image(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str
    tools: list[str] = []
    budgets: list[Budget] | None = None


def refusal(text):
    with pytest.raises(BadInput) as caught:
        Document(text, "f.yaml").validate(Image)
    return str(caught.value)


@pytest.mark.parametrize(
    "text", ["no", "on", "yes", "Off", "2027-01-02", "1:30", "010", "0x1f", "1_000", ".", "-x"]
)
def test_lookalikes_stay_text(text):
    assert Document(f"a: {text}", "f").data == {"a": text}


@pytest.mark.parametrize(
    ("text", "value"),
    [("True", True), ("~", None), ("", None), ("-5", -5), (".5", 0.5), ("1e3", 1e3), ("'5'", "5")],
)
def test_scalars(text, value):
    read = Document(f"a: {text}", "f").data["a"]
    assert (read, type(read)) == (value, type(value))


def test_special_spaces_within_text_are_kept():
    data = Document("a: 5\xa0km\nb: '\xa0x'\nc: |\n  \u3000y\n", "f").data
    assert data == {"a": "5\xa0km", "b": "\xa0x", "c": "\u3000y\n"}


def test_json_as_programs_and_editors_save_it():
    data = {"a": ["😀", r"\ud83d\ude00", "it's // text /* too"], "b": "https://a.test"}
    assert Document(json.dumps(data, indent="\t"), "f").data == data
    commented = '// top\n{"a": ["x", // it\'s one\n "y"], /* "b": 1, */ "c": 2,}'
    assert Document(commented, "f").data == {"a": ["x", "y"], "c": 2}


def test_aliases_and_merges():
    data = Document("a: &x {p: 1, q: 2}\nb: *x\nc: {q: 3, <<: *x}", "f").data
    assert data == {"a": {"p": 1, "q": 2}, "b": {"p": 1, "q": 2}, "c": {"p": 1, "q": 3}}


def test_every_problem_is_listed_with_its_line():
    text = "nmae: x\ntools:\n  - a\n  - 5\nbudgets:\n  - calls: 1\n  - excpet: x\n"
    assert refusal(text).splitlines() == [
        "f.yaml:1: name: is required",
        "f.yaml:1: nmae: unknown key 'nmae'; did you mean 'name'?",
        "f.yaml:4: tools[1]: Input should be a valid string",
        "f.yaml:7: budgets[1].calls: is required",
        "f.yaml:7: budgets[1].excpet: unknown key 'excpet'; did you mean 'except'?",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("name: a\nname: b", "f.yaml:2: name: already given on line 1"),
        ("name: a\ntools:\n\t- b", "f.yaml:3: .*not tabs"),
        ("name: **/x", "f.yaml:1: .*in quotes"),
        ("name:\xa0a\ntools: []", "no-break spaces"),
        ("name: a\ntools:\n\xa0\xa0- b", "line 3.*no-break"),
        ("budgets:\n  - calls: 1\n  \xa0\xa0except: x", "f.yaml:3: .*no-break"),
        ("tools:\n  - a\n   \xa0- b\nname: a", "f.yaml:3: .*no-break"),
        ("tools:\n\u3000name: a", r"f.yaml:2: .*U\+3000"),
        ("```yaml\nname: a\n```", "remove the ```"),
        ("name: \u201cpay\u201d", "f.yaml:1: .*curly quotes"),
        ("\nname: pay\u200b", r"f.yaml:2: .*invisible U\+200B"),
        ('{/* a\n*/ "name": 5}', "f.yaml:2: name"),
        ("name: *x", "f.yaml:1: .*in quotes"),
        ("name: !!python/name:os.getcwd ''", "f.yaml:1: tags"),
        ("name: a\n---\nname: b", "f.yaml:2: a second document"),
        ("name: &a [*a]", "f.yaml:1: no anchor"),
        ("[a]: b", "a key must be text"),
        ("<<: 5", "takes a mapping"),
        ("\nname: a\0", "f.yaml:2: .*UTF-8"),
        ("name: \ud800", "f.yaml:1: .*UTF-8"),
        ("tools: [a,\nname: b", "from line 1"),
        ("", "f.yaml:1: must be a mapping.*empty"),
    ],
)
def test_bad_yaml_names_its_line(text, expected):
    with pytest.raises(BadInput, match=expected):
        Document(text, "f.yaml").validate(Image)


def test_bombs_are_refused_quickly():
    wide = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))
    deep = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))
    start = time.process_time()
    assert "counting aliases" in refusal(wide)
    assert "nested" in refusal(deep)
    assert "nest" in refusal("[" * 1_000_000)
    assert "nest" in refusal("- " * 1_000_000)
    assert time.process_time() - start < 2


def test_a_windows_file_reads_the_same(tmp_path):
    path = tmp_path / "f.yaml"
    path.write_bytes("\ufeffname: é\r\ntools:\r\n  - a\r\n".encode())
    assert Document(read_text(path), "f").validate(Image) == Image(name="é", tools=["a"])


def test_unreadable_files(tmp_path, monkeypatch):
    path = tmp_path / "f.yaml"
    with pytest.raises(BadInput, match=r"f\.yaml: No such file"):
        read_text(path)
    with pytest.raises(BadInput, match="Is a directory"):
        read_text(tmp_path)
    path.write_bytes(b"a: 1\nb: \xe9")
    with pytest.raises(BadInput, match=r"f\.yaml:2: this is not UTF-8"):
        read_text(path)
    monkeypatch.setattr(limits, "DOCUMENT_BYTES", 4)
    with pytest.raises(BadInput, match="Shorten it"):
        read_text(path)
