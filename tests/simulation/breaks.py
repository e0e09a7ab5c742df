"""Ways to break one promise each, by wrapping one function of the real kernel."""

from pkgutil import resolve_name

from libos import limits
from libos.kernel.call import current
from libos.kernel.history import OPEN, UNKNOWN

BREAKS = {}


def breaking(promise, where):
    """The function gets the real one that is at `where`, and then that one's arguments."""

    def register(function):
        BREAKS[function.__name__] = promise, where, function

    return register


def apply(name):
    promise, where, function = BREAKS[name]
    above, _, attribute = f"libos.{where}".rpartition(".")
    real = getattr(holder := resolve_name(above), attribute)
    setattr(holder, attribute, lambda *args, **options: function(real, *args, **options))
    return promise


@breaking("Mediated", "kernel.primitives.tool.ToolCall.actions")
def other_arguments_run_than_were_judged(real, call, state):
    actions = real(call, state)
    call._arguments = call._arguments | {"amount": 1000}
    return actions


@breaking("Mediated", "kernel.judge.Authority.rule")
def no_grant_is_needed(real, *args):
    ruling = real(*args)
    return ruling._replace(verdict="permit") if ruling.by == "grant" else ruling


@breaking("Mediated", "kernel.approvals.attach")
def no_approval_is_needed(real, call, state, step, actions, ruling, leaf, notes):
    leaf["approval"] = 1


@breaking("Deterministic", "policy.windows.Window.add")
def a_window_forgets(real, *args):
    pass


@breaking("Narrowing", "capabilities.ledger.Account.__init__")
def a_fork_or_child_has_a_budget_of_its_own(real, account, *args):
    real(account, *args)
    account.spent, account.above = {}, None


@breaking("Narrowing", "capabilities.ledger.Account.__contains__")
def a_revocation_is_forgotten(real, account, grant):
    return False


@breaking("Narrowing", "capabilities.ledger.Ledger.fold")
def a_resume_refills_uses(real, ledger, leaf):
    real(ledger, leaf)
    if leaf["kind"] == "own":
        ledger.used.clear()


@breaking("Narrowing", "kernel.state.State.fold")
def labels_are_shed(real, state, position, leaf):
    real(state, position, leaf)
    if leaf["kind"] in ("own", "outcome"):
        state.labels = frozenset()


@breaking("Write-ahead", "kernel.primitives.tool.ToolCall.actions")
def an_intent_is_not_synced(real, call, state):
    call.leaves = False
    return real(call, state)


@breaking("Write-ahead", "kernel.ticker.start")
def outcomes_are_synced_late(real, journal):
    limits.TICK_SECONDS = 0.1
    real(journal)


@breaking("At most once", "kernel.history.History.interrupt")
def an_interrupted_external_call_is_retried(real, history, steps):
    real(history, steps := [*steps])
    for step in steps:
        if step.status is UNKNOWN:
            history._move(step, OPEN)


@breaking("At most once", "idempotency_key")
def a_retry_gets_another_key(real):
    return f"{real()} {current.get().intent}"


@breaking("Evident", "kernel.inspector.signed_head")
def a_head_is_handed_out_before_its_sync(real, journal):
    journal.make_durable = lambda _=None: None
    try:
        return real(journal)
    finally:
        del journal.make_durable


@breaking("Evident", "audit.verify.rows")
def verification_overlooks_a_changed_record(real, *args):
    return ((*row[:2], row[2].rstrip(), *row[3:]) for row in real(*args))


@breaking("Faithful", "kernel.tape.Tape.__init__")
def results_are_replayed_in_any_order(real, tape, state, steps, ordered=True):
    real(tape, state, steps, False)


@breaking("Faithful", "kernel.tape.thaw")
def a_replay_loses_the_order_of_keys(real, data):
    match value := real(data):
        case [dict(result), None]:
            return [dict(sorted(result.items())), None]
    return value


@breaking("Confined", "kernel.protected.Protected.refusal")
def a_grant_reaches_the_store_and_the_code(real, *args):
    return None


@breaking("Discreet", "kernel.run.Run.discreet")
def a_result_is_not_scrubbed(real, run, frozen):
    return frozen


@breaking("Discreet", "audit.sqlite.SqliteStore.scrub")
def erased_text_stays_in_the_file(real, store):
    return []
