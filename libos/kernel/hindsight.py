"""A recorded step, explained in the situation that it had."""

from functools import lru_cache, partial

from libos.audit.records import Leaf
from libos.errors import BadInput
from libos.kernel import judge, policies, tracking
from libos.kernel.inspector import Inspector, PathLike
from libos.kernel.journal import Journal
from libos.kernel.proving import call_of
from libos.kernel.recorded import Recorded
from libos.kernel.review import Review, span
from libos.kernel.state import State, inherited
from libos.kernel.tallies import first_after
from libos.policy.policy import Policy
from libos.policy.situation import Situation
from libos.policy.tools.explanation import Explanation, explain, headline
from libos.policy.tools.moments import Moment
from libos.policy.trial import Trial

_REFUSERS = {
    "grant": "no grant covered it",
    "budget": "the budget was spent",
    "kernel": "the kernel protects its target",
}


def explain_step(
    kernel: Inspector, pid: str, step: int, policy: Policy | PathLike | None = None
) -> Explanation:
    """Under the policy that judged it, or as `what_if` would judge it under another."""
    other = None if policy is None else policies.load(policy, draft=True)
    used, moment, leaf = kernel._read(pid, partial(_recall, step=step, policy=other))
    explanation, (op, target, _) = explain(used, moment), moment.actions[0]
    was = headline(leaf["verdict"], leaf.get("rules", []))
    explanation.notes.append(f"Step {step}, {op} {target!r:.200}, is on record as {was}.")
    own = [judge.REASONS[id] for id in leaf.get("rules", ()) if id in judge.REASONS]
    if by := leaf.get("by"):
        own.append(f"It was refused because {_REFUSERS.get(by, by)}.")
    if own:
        explanation.notes.append(f"{' '.join(own)} No policy changes that. The policy alone says:")
        explanation.remedies.clear()
    elif policy is None and used.counters and explanation.verdict != leaf["verdict"]:
        explanation.notes.append(
            "That verdict stands. Calls that an `over` rule counted then have been erased or are "
            "not in this bundle, so without them the policy says:"
        )
        explanation.remedies.clear()
    return explanation


def _recall(
    journal: Journal, state: State, step: int, policy: Policy | None
) -> tuple[Policy, Moment, Leaf]:
    position = call_of(state, step)
    records = [
        it for it in inherited(journal.log, journal.chain, state.pid) if it[1].get("step") == step
    ]
    leaf, (args, notes) = journal.log.read(position)
    if "policy" not in leaf or leaf.get("by") == "call":
        raise BadInput(f"No policy judged step {step}. `agentctl log {state.pid}` shows it.")
    digest, first = leaf["policy"], position == state.steps[step - 1].first
    actions = tracking.judged(leaf["op"], args, notes)
    if leaf["op"] == "model":
        actions = [Recorded(state, state.steps[step - 1]).action()]
    for at, outcome in records:
        if outcome["kind"] == "outcome" and outcome.get("verdict") == "deny":  # a command's writes
            position, leaf, first = at, outcome, True
            actions = tracking.writes(journal, tracking.find_origin(journal, state.pid), leaf)
    if not actions:
        raise BadInput(f"Step {step} changed no file, so there was nothing to judge.")
    if policy is None:
        policy = Policy.restore(journal.store.blob(digest).decode())
        if digest == state.policy_digest and state.policy_path:
            policy.sources[0].document.name = state.policy_path
    recall = _as_it_was if policy.digest == digest else _as_it_would_be
    situation = recall(journal, policy, state, position, leaf)
    situation.again = leaf.get("again", 0)
    how = tracking.flags(notes)
    return policy, Moment(actions, leaf["time"], situation, how, first), leaf


def _as_it_was(journal: Journal, policy: Policy, state: State, stop: int, leaf: Leaf) -> Situation:
    trial, origin = Trial(policy), lru_cache(None)(partial(tracking.find_origin, journal))
    subject, root = tracking.Tracker.of(journal, policy, leaf["pid"], stop - 1).subject, state.root
    subject.labels = frozenset(leaf.get("labelled", ()))
    start, counters = journal.state(root).first, policy.counters
    if counters:
        start = min(start, first_after(journal, leaf["time"] - counters.longest))
    for record in journal.log.stream(start, stop) if policy.historic else ():
        if "risk" in (earlier := record[1]) and earlier.get("root", earlier["pid"]) == root:
            trial.risk[root] = {**trial.risk.get(root, {}), **earlier["risk"]}
        added = tracking.counted(journal, counters, origin, *record, stop) if counters else ()
        for time, id, key, amount in added:
            trial.windows[id].add(time, key, amount)
    return trial.situation(subject)


def _as_it_would_be(
    journal: Journal, policy: Policy, state: State, stop: int, leaf: Leaf
) -> Situation:
    start, _, root, _ = span(journal, policy, state.pid)
    review = Review(journal, policy, root)
    for record in journal.log.stream(start, stop) if policy.historic else ():
        review.fold(*record)
    return review.situation(leaf["pid"], stop)
