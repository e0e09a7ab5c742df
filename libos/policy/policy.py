"""A policy: rules in, verdicts out."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from libos import limits
from libos.capabilities.action import OPS, Action
from libos.capabilities.commands import Command, parts
from libos.capabilities.targets import canonical, refusal
from libos.documents import Document, read_text
from libos.policy.baseline import GIT, PRIVATE_NET, is_private
from libos.policy.conditions import Facts
from libos.policy.index import Index, Selection
from libos.policy.rules import Reader, Rule

_CACHED_CHARS = 512  # a longer target is looked up afresh, so that the cache stays small
_VERBS = {"deny": "denies this", "defer": "asks for approval"}
_ENDINGS = {"deny": ".", "defer": ", and its default is to ask for approval."}


class Decision(NamedTuple):
    verdict: str
    rules: list[str]
    """The first few rules that gave the verdict, in file order. Empty if the default did."""
    reason: str


class Policy:
    """Make one with `load`, `parse` or `permissive`."""

    def __init__(self, text: str, reader: Reader) -> None:
        self.text = text
        self.digest = sha256(text.encode()).hexdigest()
        self.path: Path | None = None
        self.default = reader.default
        self.rules = reader.rules
        self._all = [*reader.rules, *reader.baseline]
        self._ids = [rule.id for rule in self._all]
        self._by_id = dict(zip(self._ids, self._all, strict=True))
        self._index = Index(self._all)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        policy = cls.parse(read_text(Path(path)), os.fspath(path))
        policy.path = Path(path).absolute()
        return policy

    @classmethod
    def parse(cls, text: str, name: str = "policy") -> "Policy":
        """Raises one BadInput that lists every problem with its line."""
        document = Document(text, name)
        reader = Reader(document.data)
        if reader.problems:
            raise document.error(reader.problems)
        return cls(text, reader)

    @staticmethod
    @cache
    def permissive() -> "Policy":
        """Only the baseline: the rest is left to the grants."""
        return Policy("default: permit\n", Reader({"default": "permit"}))

    def decide(
        self,
        action: Action,
        context: Mapping[str, Any] = MappingProxyType({}),
        *,
        now: int = 0,
        folder: bool = False,
        named: bool = False,
    ) -> Decision:
        """Never raises: an error in deciding is a deny.

        `now` is in milliseconds since the epoch. `folder` says that the target is a folder whose
        entries will be judged one by one; `named`, that a grant names the URL's host outright.
        """
        try:
            op, written, args = action
            spelt = self._index.spelt.get(op)
            if spelt and type(written) is str and not folder and (selected := spelt.get(written)):
                return self._first(selected, (op, written, args, context, now), named, self.default)
            target = canonical(OPS[op], written) if op in OPS else None
            if target is None:
                return Decision("deny", [], f"No rule can permit this: {refusal(action)}.")
            if op == "exec":
                return self._decide_line(target, args, context, now)
            select = self._index.cached if len(target) <= _CACHED_CHARS else self._index.select
            facts = op, target, args, context, now
            return self._first(select(op, target, folder), facts, named, self.default)
        except Exception as error:
            return Decision("deny", [], f"The rules failed on this action: {type(error).__name__}.")

    def _first(self, selected: Selection, facts: Facts, named: bool, default: str) -> Decision:
        op, target, args, _, _ = facts
        for effect, nodes in selected:
            hits: list[int] = []
            for node in nodes:
                node.collect(args, facts, hits)
            if op == "net" and effect == "deny" and (named or not is_private(target)):
                hits = [at for at in hits if self._ids[at] != PRIVATE_NET]
            if hits and op == "fs.write" and args.get("inert") is True:
                hits = [at for at in hits if self._ids[at] != GIT]
            if not hits:
                continue
            if len(hits) == 1:
                ids = [self._ids[hits[0]]]
            else:
                hits = sorted(set(hits))[: limits.DECIDING_RULES]
                ids = [*map(self._ids.__getitem__, hits)]
            reason = "" if effect == "permit" else _reason(self._all[hits[0]], args)
            return Decision(effect, ids, reason)
        if default == "permit":
            return Decision(default, [], "")
        reason = f"No rule of the policy permits {op} {target[:200]!r}{_ENDINGS[default]}"
        return Decision(default, [], reason)

    def _decide_line(
        self, line: str, args: Mapping[str, Any], context: Mapping[str, Any], now: int
    ) -> Decision:
        """The strictest of the decisions on its commands."""
        decisions = []
        for command, incidental in parts(line, args):
            selected = self._index.select("exec", command, False, incidental)
            default = "permit" if incidental else self.default
            decision = self._first(selected, ("exec", command, args, context, now), False, default)
            if decision.verdict != "permit":
                naming = _naming(command, bool(decision.rules) and command != line)
                decision = decision._replace(reason=decision.reason + naming)
            if decision.verdict == "deny":
                return decision
            decisions.append(decision)
        deciding = [each for each in decisions if each.verdict == "defer"] or decisions
        rules = dict.fromkeys(id for each in deciding for id in each.rules)
        return deciding[0]._replace(rules=list(rules))

    def fingerprint(self, rule_ids: Iterable[str]) -> str:
        """Changes when one of these rules changes its meaning or goes; for none, the default."""
        rules = [self._by_id.get(id) for id in sorted(set(rule_ids))]
        meanings = [rule and rule.meaning() for rule in rules]
        return sha256(ascii(meanings or self.default).encode()).hexdigest()


def _reason(rule: Rule, args: Mapping[str, Any]) -> str:
    reason = f"Rule {rule.id} {_VERBS[rule.effect]}{': ' if rule.reason else '.'}{rule.reason}"
    for test in rule.selector.tests:
        if test.answer(args) is None:
            return f"{reason} The argument {test.field} is missing or of the wrong type."
    return reason


def _naming(command: Command, quote: bool) -> str:
    name = f" The command is `{command:.200}`." if quote else ""
    return name + (" What it runs can't be told from its text; spell it out." * command.unknown)
