"""`policy check` finds each trap at its line, and is silent on policies that are sound."""
# ruff: noqa: E501 - a case a line

import json
from cProfile import Profile
from pathlib import Path

import pytest

from libos import BadInput, Policy
from libos.documents import Document
from libos.policy.includes import PACKS, packs
from libos.policy.reader import POLICY_KEYS
from libos.policy.rules import OVER_KEYS, RULE_KEYS
from libos.policy.tools import lints
from libos.policy.tools.schema import schema
from libos.policy.tools.signatures import Tools, read_tools
from tests.cli.shell import agentctl, data
from tests.policy.test_diff import PAY, WIDER, text
from tests.test_docs import ROOT, blocks, shell

pytestmark = pytest.mark.slow
MAIL = "op: tool, target: mail"
TRAPS = [
    ("short-reach", "'**/.env'", "permit", "deny, op: fs.read, target: .env"),
    ("short-reach", "'**/*.key'", "permit", "defer, op: fs.write, target: '*.key'"),
    ("short-reach", "'secrets/**'", "permit", "deny, op: fs.read, target: secrets/*"),
    ("short-reach", "write 'evil.com'", "permit", "deny, op: net, target: 'https://evil.com'"),
    ("short-reach", "'a.com/admin/**'", "permit", "deny, op: net, target: a.com/admin"),
    ("short-reach", "'**/*.pem'", "permit", f"deny, {PAY}, args: {{file: {{path: '*.pem'}}}}"),
    ("shadowed", "deny r0 (policy:3)", "deny", "deny, op: tool, target: 'p*'", f"permit, {PAY}"),
    ("shadowed", "deny r0", "permit", f"deny, {PAY}, args: {{n: {{gt: 9}}}}", f"defer, {PAY}, args: {{n: {{gt: 99}}}}"),
    ("shadowed", "'.env', as the deny baseline-env", "deny", "permit, op: fs.read, target: [a, .env]"),
    ("redundant", "adds nothing to r0", "permit", f"deny, {PAY}", f"deny, {PAY}"),
    ("redundant", "adds nothing to r0", "deny", f"permit, {PAY}", f"permit, {PAY}, args: {{n: 1}}"),
    ("dead", "`except`", "permit", "deny, op: fs.read, target: a/b, except: a/**"),
    ("dead", "tests", "deny", f"permit, {PAY}, args: {{n: {{eq: 1, gt: 5}}}}"),
    ("dead", "never fires", "deny", f"permit, {PAY}, args: {{n: 1}}, unless: {{args: {{n: [1, 2]}}}}"),
    ("idle-permit", "default: deny", "permit", f"permit, {PAY}, args: {{n: {{le: 5}}}}"),
    ("label-opens", "label u", "deny", "labels: {u: []}", f"permit, {PAY}, labelled: u"),
    ("label-opens", "label u", "permit", "labels: {u: []}", f"deny, {PAY}, unless: {{labelled: u}}"),
    ("scope", "tree", "permit", f"deny, {PAY}, over: {{max: 1, per: 1h, scope: process}}"),
    ("over-one", "'pay*'", "deny", "permit, op: tool, target: 'pay*'", f"deny, {PAY}, over: {{max: 1, per: 1h}}"),
    ("unreachable", "come first", "deny", f"permit, {PAY}, after: {{{MAIL}}}"),
    ("unreachable", "labels.u", "deny", f"labels: {{u: {{{MAIL}}}}}"),
    ("unreachable", "stages.b", "permit", f"stages: {{a: , b: {{{MAIL}, stage: b}}}}"),
    ("unused", "`from`", "permit", f"trusted: {{t: {{{MAIL}, fields: id}}}}"),
    ("unused", "`approvers`", "permit", "roles: {boss: ann}"),
    ("argument", "did you mean 'method'", "deny", "permit, op: net, args: {metod: GET}"),
    ("argument", "write GET", "deny", "permit, op: net, args: {method: get}"),
]  # fmt: skip
SOUND = [
    ("permit", "permit, op: exec, target: ls"),
    ("permit", "deny, op: fs.read, target: [./notes, '**/*.key', a/**]", "deny, op: net, target: 'http://*'"),
    ("deny", f"permit, {PAY}", f"defer, {PAY}, args: {{n: {{gt: 9}}}}", f"deny, {PAY}, args: {{n: {{gt: 99}}}}"),
    ("deny", f"permit, {PAY}", f"deny, {PAY}, mode: shadow", f"deny, {PAY}, over: {{max: 1, per: 1h, scope: process}}"),
    ("permit", "roles: {boss: ann}", f"defer, {PAY}", f"defer, {PAY}, args: {{n: 1}}, approvers: boss"),
    ("deny", "permit, op: net", "permit, op: fs.write, target: HEAD"),
    ("permit", f"deny, {PAY}, over: {{max: 9, per: 1h}}", f"deny, {PAY}, over: {{max: 99, per: 1d}}"),
]  # fmt: skip


@pytest.mark.parametrize("case", TRAPS, ids=lambda case: case[0])
def test_a_trap_is_reported_once_with_its_line_and_fix(case):
    code, words, *said = case
    (found,) = lints.check(Policy.parse(written := text(*said)))
    line = written.count("\n") + (written[-1] != ":")
    assert (found.code, found.place) == (code, f"policy:{line}")
    assert words in found.message


@pytest.mark.parametrize("said", SOUND)
def test_near_misses_are_let_be(said):
    assert lints.check(Policy.parse(text(*said))) == []


def _object(*required, **properties):
    return {"type": "object", "properties": properties, "required": [*required]}


STRING, NUMBER = {"type": "string"}, {"type": "integer"}
LISTED = [
    {"name": "pay", "inputSchema": _object("amount", "to", "unit", amount=NUMBER, to=STRING, unit={"enum": ["EUR"]}, rush={"type": "boolean"})},
    {"type": "function", "function": {"name": "mail", "parameters": _object("to", to={"type": "array", "items": STRING})}},
    {"name": "book", "inputSchema": _object(), "outputSchema": {**_object(people={"type": "array", "items": {"$ref": "#/$defs/P"}}), "$defs": {"P": _object(email=STRING)}}},
]  # fmt: skip
FROM_BOOK = f"deny, {PAY}, unless: {{from: {{to: t}}}}"
MISFITS = [
    ("error", "did you mean 'amount'", f"deny, {PAY}, args: {{amonut: {{gt: 1}}}}"),
    ("error", "did you mean 'mail'", "deny, op: tool, target: maill"),
    ("warning", "no tool matches", "deny, op: tool, target: launch"),
    ("error", "of type string, not number", f"deny, {PAY}, args: {{to: {{gt: 1}}}}"),
    ("error", "of type number, not string", f"deny, {PAY}, args: {{amount: '5'}}"),
    ("error", "write to.*", f"deny, {MAIL}, args: {{to: ann}}"),
    ("error", "did you mean 'EUR'", f"deny, {PAY}, args: {{unit: EURO}}"),
    ("error", "no amont", f"deny, {PAY}, when: 'args.amont > 1 && args.to.startsWith(\"args.x\")'"),
    ("error", "no too", f"deny, {PAY}, unless: {{args: {{too: a}}}}"),
    ("error", "write to.*", f"deny, {MAIL}, unless: {{from: {{to: goal}}}}"),
    ("error", "no total", f"deny, {PAY}, over: {{sum: total, max: 1, per: 1h}}"),
    ("error", "not number", f"deny, {PAY}, over: {{sum: to, max: 1, per: 1h}}"),
    ("error", "no who", f"deny, {PAY}, over: {{max: 1, per: 1h, by: [args.who, context.x, target]}}"),
    ("error", "no payee", f"defer, {PAY}, remember: [payee]"),
    ("error", "book: there is no to", f"deny, {PAY}, unless: {{after: {{op: tool, target: book, same: [to]}}}}"),
    ("error", "pay: there is no id", f"deny, {PAY}, unless: {{after: {{op: tool, target: book, same: {{id: result.people.*.email}}}}}}"),
    ("error", "no cc", f"labels: {{u: {{{MAIL}, args: {{cc: a}}}}}}"),
    ("error", "did you mean 'email'", "trusted: {t: {op: tool, target: book, fields: structuredContent.people.*.mail}}", FROM_BOOK),
    ("error", "write people.*.email", "trusted: {t: {op: tool, target: book, fields: people.email}}", FROM_BOOK),
    ("warning", "always holds", "deny, op: tool, target: [pay, mail], args: {amount: {gt: 1}}"),
    ("warning", "has(args.rush)", f"deny, {PAY}, args: {{rush: true}}"),
    (None, "", f"deny, {PAY}, args: {{rush: true}}, when: has(args.rush)"),
    (None, "", "deny, op: tool, target: [bank/pay, mail], args: {to.*: ann}"),
    (None, "", "trusted: {t: {op: tool, target: book, fields: people.*.email}}", FROM_BOOK),
    (None, "", "include: ['pack:payments', 'pack:mcp-git']"),
]  # fmt: skip


@pytest.mark.parametrize("case", MISFITS)
def test_names_and_types_are_checked_against_the_tools(case, tmp_path):
    level, words, *said = case
    (tmp_path / "tools.json").write_text(json.dumps({"result": {"tools": LISTED}}), "utf-8-sig")
    found = lints.check(
        Policy.parse(text("permit", *said)), Tools(read_tools(tmp_path / "tools.json"))
    )
    assert [each.level for each in found] == [level] * bool(level), found
    assert all(words in each.message for each in found)


@pytest.mark.parametrize("written", ["", "{}", "[1]", '[{"function": 3}]', "{"])
def test_a_bad_list_of_tools_is_refused(written, tmp_path):
    (tmp_path / "tools.json").write_text(written)
    with pytest.raises(BadInput, match="tools.json"):
        read_tools(tmp_path / "tools.json")


SHIPPED = [*ROOT.glob("examples/*/policy.yaml"), ROOT / "libos/cli/starter/policy.yaml"]


@pytest.mark.parametrize(
    "path", [*SHIPPED, *PACKS.glob("*.yaml")], ids=lambda it: f"{it.parent.name}/{it.name}"
)
def test_nothing_is_said_of_what_is_shipped(path):
    from libos.cli.policy.check import tools_of

    images = [str(it) for it in path.parent.glob("*.yaml") if "\ntools:" in it.read_text()]
    assert lints.check(Policy.load(path), tools_of(images, None)) == []


def test_exit_statuses_and_an_images_tools(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agent.yaml").write_text("{model: 'openai:gpt-5', tools: [t.py:pay]}")
    Path("t.py").write_text(
        "from dataclasses import dataclass\n@dataclass\nclass Receipt:\n    id: str\n"
        "def pay(to: str) -> list[Receipt]: ...\n"
    )
    trust = f"trusted: {{t: {{{PAY}, fields: '*.ids'}}}}"
    Path("p.yaml").write_text(text("permit", trust))
    assert "p.yaml:2: warning" in agentctl("policy", "check", "p.yaml").stdout
    assert not data("policy", "check", "p.yaml", "--strict", status=1)["ok"]
    assert (
        "did you mean 'id'"
        in agentctl("policy", "check", "p.yaml", "--image", "agent.yaml", status=1).stdout
    )
    Path("p.yaml").write_text(text("deny", "labels: {u: []}", f"permit, {PAY}, labelled: u"))
    assert "p.yaml:4" in agentctl("policy", "check", "p.yaml", "--system", status=2).stderr


def test_a_wasi_tool_has_the_schema_beside_it(tmp_path):
    from wasmtime import wat2wasm

    from libos.cli.policy.check import tools_of

    module = '(module (memory (export "memory") 1) (func (export "_start")))'
    (tmp_path / "pay.wasm").write_bytes(wat2wasm(module))
    (tmp_path / "pay.json").write_text(json.dumps({"schema": LISTED[0]["inputSchema"]}))
    (tmp_path / "agent.yaml").write_text("{model: 'openai:gpt-5', tools: [pay.wasm]}")
    policy = Policy.parse(text("permit", MISFITS[0][2]))
    (found,) = lints.check(policy, tools_of([str(tmp_path / "agent.yaml")], None))
    assert "did you mean 'amount'" in found.message


def test_the_work_for_each_rule_does_not_grow_with_the_policy():
    def calls(count):
        kinds = [f"{PAY}, args: {{{it}}}" for it in ("to: u%d", "n: {gt: %d}", "q: {regex: x%d}")]
        kinds += ["op: fs.read, target: d%d/**", f"{PAY}, when: args.n == %d"]
        said = [f"{('permit', 'deny')[n % 2]}, {kinds[n % 5] % n}" for n in range(count)]
        policy = Policy.parse(text("deny", *said))
        with Profile() as profile:
            lints.check(policy)
        return sum(each.callcount for each in profile.getstats())

    assert calls(900) <= 4 * calls(300)


def test_the_schema_has_the_loaders_keys():
    made = schema()
    rule = made["definitions"]["rule"]["properties"]
    assert {*made["properties"]} == {*POLICY_KEYS}
    assert {*rule} == {*RULE_KEYS}
    assert {*rule["over"]["properties"]} == {*OVER_KEYS}


def test_the_schema_and_the_loader_agree():
    from jsonschema import Draft7Validator

    Draft7Validator.check_schema(made := data("policy", "schema"))
    pages = (
        it
        for page in ("policy", "history", "governance", "packs")
        for it in blocks(f"docs/{page}.md", "yaml")
    )
    good = [
        *(it for it in pages if not it.startswith("grants")),
        *(new for _, new in WIDER.values()),
    ]
    good += [it.read_text() for it in (*SHIPPED, *PACKS.glob("*.yaml"))]
    good += ["", f"include: [{', '.join(f'pack:{it}' for it in packs())}]"]
    for written in good:
        Draft7Validator(made).validate(Document(written, "policy").data)
    slips = [
        "efect: x",
        "args: {n: {gte: 1}}",
        "args: {n: {gt: '1'}}",
        "args: {n: {in: a}}",
        "except: []",
        "expires: 1h",
    ]
    slips += [
        "over: {max: 1}",
        "over: {max: 1, per: 60}",
        "from: {to: goal}",
        "unless: {op: net}",
        "weight: 0",
    ]
    slips += ["after: {target: a}", "after: {op: tool, risk: 1}", "mode: audit"]
    bad = [text("deny", f"deny, {PAY}, {it}") for it in slips]
    bad += [
        "default: allow",
        "rule: []",
        "rules: [{effect: deny, op: net}]",
        "rules: [{id: a, effect: deny, op: fs}]",
    ]
    bad += ["labels: {Bad: []}", "trusted: {t: {op: tool}}", "include: pack:nope", "roles: [a]"]
    for written in bad:
        assert not Draft7Validator(made).is_valid(Document(written, "policy").data), written
        with pytest.raises(BadInput):
            Policy.parse(written)


def test_the_page_shows_what_is_printed(tmp_path):
    (tmp_path / "policy.yaml").write_text(blocks("docs/checking.md", "yaml")[0])
    printed = shell("".join(blocks("docs/checking.md", "sh")), tmp_path)
    assert all(it in printed for it in blocks("docs/checking.md", "text"))
