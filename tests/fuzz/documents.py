"""A policy, an image, policy tests or a file of MCP servers: it loads, or BadInput names it.

What loads has to work: no rule fails on an action, and the tools for policies run.
"""

import json
from contextlib import contextmanager

from libos.adapters.mcp import config
from libos.documents import Document
from libos.errors import BadInput
from libos.kernel import images
from libos.policy.policy import Policy
from libos.policy.tools import cases, lints, outcomes
from libos.policy.tools.explanation import explain
from libos.policy.tools.moments import made_up, suppose
from libos.policy.tools.spelling import flow
from tests.fuzz.mutations import lines_of, of_json, of_text

POLICIES = [
    """{labels: {web: [{op: net}]}, risk: {half_life: 1h, denied: 1}, quarantine: [web], rules: [
    {id: a, effect: permit, op: [tool, fs.read], target: ["pay", "**/*.md"], except: x},
    {id: b, effect: deny, op: tool, labelled: web, unless: {from: {to: [goal]}}, weight: 2},
    {id: c, effect: defer, op: tool, over: {sum: amount, max: 9, per: 1h, by: to, scope: tree}},
    {id: d, effect: deny, op: exec, target: git push, risk: 5, reason: No., mode: shadow}]}""",
    """{default: permit, disable: [baseline-env], roles: {boss: [ann, bo]}, rules: [
    {id: a, effect: defer, op: tool, approvers: {role: boss, quorum: 2}, expires: 1h,
     remember: [to], args: {amount: {gt: 1, le: 5},
     to: {in: [a, 1], glob: "a*", regex: "a+"}, f: {path: "a/**"}}},
    {id: b, effect: deny, op: net, target: "*.example.com", when: "args.method == 'PUT'",
     context: {tenant: a}, image: "pay*"}]}""",
    """{stages: {one: [], two: [{op: tool, target: pay, result: {ok: true}}]},
    trusted: {book: [{op: tool, fields: "*.to", where: "item.ok"}]}, rules: [
    {id: a, effect: permit, op: tool, stage: [one], from: {to: [book, absent]}},
    {id: b, effect: permit, op: exec, after: {op: tool, same: {to: result.to}, within: 1h,
     since: {op: fs.write}}}]}""",
]
IMAGES = [
    """{name: a, model: "openai:x", instructions: Go., tools: ["a.py:b"], policy: p.yaml,
    grants: [{op: tool, target: pay, args: {n: {le: 5}}, uses: 3, expires: 1h}], skills: [s],
    budget: {calls: 2, usd: 1.5, time: 1h, exec.memory: 1GiB}, priority: 1, window: 9000,
    prices: {"openai:x": {input: 1, output: 2}}, schemas: {"a/*": {type: object}},
    resources: {CPU: 1}, weight: 2}""",
    """{command: [ls, -l], limits: {time: 10m, memory: 1GiB, processes: 9}, env: [A],
    expose: [/usr], forward: [8000], sandbox: {runtime: podman, image: a},
    secrets: {T: {env: T, hosts: [example.com]}}}""",
]
CASES = """{image: a, at: "2030-01-01T00:00:00Z", cases: [
    {name: a, op: tool, target: pay, args: {to: a, amount: 1}, expect: permit, rules: [a]},
    {goal: Pay a., labels: [web], context: {t: 1}, steps: [{wait: 1h}, {release: web},
    {op: spawn, target: k, child: k, approved: true}, {start: o}, {receives: o},
    {op: exec, target: git push, repeat: 2, expect: deny, shadow: deny, result: {ok: true}}]}]}"""
SERVERS = """{mcpServers: {a: {command: "a b", args: [c], env: {A: "${B:-c}"}, cwd: .,
    sandbox: true, map: {t: {path: read}}, reads: [t], disabled: false, type: stdio},
    b: {url: "https://example.com/", headers: {A: b}}}, wait: 5s, max_result: 1MiB, policy: p.yaml,
    budget: {calls: 1}, grants: [{op: tool}], others: [a], workspace: ., builtin: true}"""
SEEDS = [lines_of(Document(it, "seed").data) for it in (*POLICIES, *IMAGES, CASES, SERVERS)]
ACTIONS = [
    ("tool", "pay", {"to": "a", "amount": 3}),
    ("exec", "git push; ls", {}),
    ("net", "https://a.example.com/", {}),
]

_structure = of_json(
    SEEDS, ["1h", "nan", "inf", "²", "a.b", "a.*", ".", "$keys", "'", "~x", "9" * 400]
)
_text = of_text(
    [*"{}[],:&*!#'\"\n\t-?|>\xa0", "&a ", "*a", "<<: ", "---\n", "\\ud83d", "1e99", "\\0"]
)


def mutate(data, dice):
    return (_text if dice.random() < 0.1 else _structure)(data, dice)


@contextmanager
def checking(folder):
    file, tested = folder / "file.yaml", Policy.parse(POLICIES[0])

    def check(data):
        file.write_bytes(data)
        text = data.decode(errors="replace")
        for read in (
            lambda: reads_back(Document(text, file.name).data),
            lambda: use(Policy.parse(text, file.name)),
            lambda: images.parse(Document(text, file.name)),
            lambda: config.read(file),
            lambda: [outcomes.run(tested, it) for it in brief(cases.read_cases(file, tested))],
        ):
            try:
                read()
            except BadInput as error:
                assert file.name in str(error), error

    yield check


def reads_back(value):
    if "e+" not in json.dumps(value) and "e-" not in json.dumps(value):
        assert Document(flow(value), "again").data == value


def use(policy):
    lints.check(policy)
    assert Policy.restore(policy.text).digest == policy.digest
    for action in ACTIONS:
        explained = explain(policy, suppose(policy, made_up(*action), 10**12, goal="Pay a."))
        assert "The rules failed" not in explained.reason


def brief(found):
    return [it for it in found if all(step.said.get("repeat", 1) < 20 for step in it.steps)]
