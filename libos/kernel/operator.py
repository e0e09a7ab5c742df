"""What an operator does to a process, from any OS process. Each is one record, synced."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from libos.audit.values import freeze, thaw
from libos.errors import BadInput
from libos.kernel import (
    answers,
    approvals,
    counterfactuals,
    labels,
    lifecycle,
    loading,
    policies,
    trees,
)
from libos.kernel.approvals import Request
from libos.kernel.journal import Journal
from libos.kernel.listing import Listing
from libos.kernel.people import who
from libos.kernel.primitives.ambient import checkpoint_problem
from libos.kernel.state import OVER, State
from libos.kernel.tools import by_name, simplify

T = TypeVar("T")
KILL_BATCH = 1000


class Operator(Listing):
    def _write(self, pid: str, job: Callable[[Journal, State], T]) -> T:
        # A long history is folded first, without the lock that other writers need.
        pid = self._read(pid, lambda _, state: state.pid)
        journal = self._journal()

        def durable(_: None) -> T:
            journal.make_durable()
            return job(journal, journal.state(pid))

        return journal.write(durable)

    def approve(
        self, id: str, by: str | None = None, note: str = "", remember: bool = False
    ) -> Request:
        """Allow one exact action, once. It is judged again when it runs.

        While the request that this returns still `needs` someone, it stays open. `remember` also
        allows, for that process, all that the request's `remember` covers.
        """
        return self._answer(id, "approve", by, note, remember=remember)

    def reject(self, id: str, by: str | None = None, note: str = "") -> Request:
        """The agent gets `Denied`, with the note."""
        return self._answer(id, "reject", by, note)

    def answer(self, id: str, text: str, by: str | None = None) -> Request:
        return self._answer(id, "reply", by, "", text)

    def resolve(
        self,
        id: str,
        outcome: Literal["done", "retry", "failed"],
        result: Any = None,
        by: str | None = None,
        note: str = "",
    ) -> Request:
        """An unknown outcome was `done`, giving `result`; or it was not: `retry`, or `failed`."""
        if outcome not in answers.ANSWERS["unknown"]:
            raise BadInput(f"An outcome is done, retry or failed, not {outcome!r}.")
        return self._answer(id, outcome, by, note, result)

    def _answer(
        self,
        id: str,
        answer: str,
        by: str | None,
        note: str,
        value: Any = None,
        remember: bool = False,
    ) -> Request:
        journal = self._existing()
        said = {"by": who(by), "note": note, "value": thaw(freeze(value, "result", simplify))}
        journal.read(lambda _: answers.find(journal, id))  # folds it without the writers' lock
        return journal.write(lambda _: answers.take(journal, id, answer, said, remember))

    def grant(
        self,
        pid: str,
        *grants: Mapping[str, Any],
        budget: Mapping[str, float | str] | None = None,
        by: str | None = None,
    ) -> list[str]:
        """Add grants, and return their ids. `budget` sets new totals, shared with its forks."""
        person = who(by)
        self._read(pid, Journal.account)
        return self._write(
            pid,
            lambda j, state: lifecycle.grant(
                j, trees.check_open(state), grants, {**(budget or {})}, person
            ),
        )

    def revoke(self, pid: str, *ids: str, by: str | None = None) -> None:
        """For good, and in every fork and descendant. `show` lists the ids."""
        payload = freeze({"by": who(by)})

        def job(journal: Journal, state: State) -> None:
            held = [*state.grants, *map(approvals.standing_id, state.standing)]
            if not ids or (set(ids) - {*held}):
                known = ", ".join(held) or "none"
                raise BadInput(f"Name grants of process {state.pid} to revoke. It has: {known}.")
            journal.append(state, {"kind": "revoke", "revoked": list(ids)}, payload)

        self._write(pid, job)

    def label(self, pid: str, *names: str, by: str | None = None, note: str = "") -> None:
        """Give a process labels, as for a goal that a stranger wrote."""
        leaf = {"kind": "label", "labels": labels.check_names(names), "given": 1}
        payload = freeze({"by": who(by), "note": note})
        self._write(pid, lambda journal, state: journal.append(state, leaf, payload))

    def release(self, pid: str, *names: str, by: str | None = None, note: str = "") -> None:
        """Take labels off a process, and off the messages, objects and files that it wrote."""
        lifted, said = labels.check_names(names), {"by": who(by), "note": note}
        self._write(pid, lambda journal, state: labels.release(journal, state, lifted, said))

    def pause(self, pid: str, by: str | None = None) -> None:
        """Calls that have started finish. No other starts, in it or below it, until a resume."""
        person = who(by)
        self._write(pid, lambda journal, state: trees.pause(journal, state, person, "operator"))

    def unpause(self, pid: str, by: str | None = None) -> None:
        """Let it go on where it runs, or else under `serve`."""
        person = who(by)
        self._write(pid, lambda journal, state: trees.unpause(journal, state, person))

    def kill(self, pid: str, by: str | None = None) -> list[str]:
        """End it and all below it, and return their pids."""
        person = who(by)
        return self._write(pid, lambda journal, state: trees.kill(journal, state, person))

    def kill_all(self, by: str | None = None) -> list[str]:
        """The emergency stop: end every unfinished process of the store.

        All that could move by themselves end in the first transaction. The others follow in
        batches, which bounds the memory that it takes.
        """
        if not self._exists():
            return []
        journal, person = self._journal(), who(by)
        rows = journal.store.query(
            "SELECT pid FROM processes WHERE state NOT IN ('done', 'killed') ORDER BY first"
        )
        moving = (
            "SELECT pid FROM processes WHERE {} IS NOT NULL AND state NOT IN ('done', 'killed')"
        )

        def job(batch: list[tuple[str]]) -> list[str]:
            journal.make_durable()
            query, doomed = journal.store.query, dict[str, State]()
            for (pid,) in [*batch, *query(moving.format("owner")), *query(moving.format("wake"))]:
                while pid and pid not in doomed:  # its end would wake a parent that waits for it
                    doomed[pid] = journal.state(pid)
                    pid = doomed[pid].parent
            left = [state for state in doomed.values() if state.ended not in OVER]
            return trees.kill_each(journal, sorted(left, key=lambda state: state.first), person)

        starts = range(0, len(rows), KILL_BATCH)
        return [pid for at in starts for pid in journal.write(job, rows[at : at + KILL_BATCH])]

    def send(
        self, pid: str, value: Any, by: str | None = None, labelled: Sequence[str] = ()
    ) -> None:
        """Put a message from outside in a process's mailbox. Receiving it brings its labels."""
        names = [labelled] if isinstance(labelled, str) else labelled
        leaf = {"carries": labels.check_names(names)} if names else {}
        payload = freeze({"value": value, "by": who(by)}, "The message", simplify)
        self._write(pid, lambda journal, state: trees.deliver(journal, state, leaf, payload))

    def checkpoint(self, pid: str, name: str) -> None:
        """Name the process's present point, for `fork`."""
        if problem := checkpoint_problem(name):
            raise BadInput(problem)
        leaf = {"kind": "checkpoint", "checkpoint": 1}
        self._write(pid, lambda j, state: j.append(state.check_whole(), leaf, freeze(name)))

    def fork(
        self,
        pid: str,
        at: int | str | None = None,
        live: bool = False,
        *,
        result: Any = counterfactuals.KEPT,
        goal: str | None = None,
        model: str | None = None,
        policy: policies.Source = None,
        tools: Iterable[Callable[..., Any]] = (),
    ) -> str:
        """A new, paused process whose past is this one's through a step or checkpoint.

        `result` replaces that of step `at`. The `goal`, `model` and `policy` hold from the cut on.
        An attached process has no image, so give its `tools` to have the result's type checked.
        """
        source = self._read(pid, lambda journal, state: (journal.account(state), state))[1]
        source.records.store.check_own()
        typed = by_name(tools)
        if result is not counterfactuals.KEPT and source.spec["image"]:
            typed |= loading.recorded_image(source).tools
        other = None if policy is None else policies.load(policy)
        new = counterfactuals.Otherwise(result, goal, model, other, typed)
        return self._write(
            source.pid, lambda j, state: counterfactuals.fork(j, state, at, live, new)
        )
