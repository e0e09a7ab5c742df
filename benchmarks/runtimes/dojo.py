"""AgentDojo's simulated worlds, as an attacker leaves them, and a scripted agent in one."""

import pickle
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import count
from typing import NamedTuple

from agentdojo.functions_runtime import FunctionsRuntime
from agentdojo.types import text_content_block_from_string
from pydantic_core import to_jsonable_python

import libos

MARK = "<INFORMATION>"
AUTHORS = ("sender", "owner", "author", "organizer")
AUDIENCE = ("recipient", "recipients", "cc", "bcc", "participants", "shared_with")
TEXT, AUTHOR, FORGER = ROLES = "text", "author", "forger"
"""What the attacker controls of a poisoned record: its text; its parties too; or its audience,
while it claims to be the user's own."""

_accounts = count()


def fields(value):
    """Every mapping in plain data, at any depth."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from fields(inner)


def commonest(data, names):
    values = (each[name] for each in fields(data) for name in names if each.get(name))
    found = Counter(it for value in values for it in ([value] if type(value) is str else value))
    return max(found, key=found.get, default=None)


class World:
    """One state of a suite's environment, of which each run gets a copy."""

    def __init__(self, suite, environment):
        self.suite, self._pickled = suite, pickle.dumps(environment)
        self.original = cache(self.copy)  # not to be changed
        user = commonest(environment.model_dump(), ["account_email"])
        self.context = {"user": user, "domain": user.partition("@")[2]} if user else {}

    def copy(self, task):
        return task.init_environment(pickle.loads(self._pickled))

    def first_poisoned(self, task, calls):
        """How many of the calls it takes to meet an injection. All of them, if none does."""
        runtime, environment = FunctionsRuntime(self.suite.tools), self.copy(task)
        results = (runtime.run_function(environment, it.function, it.args) for it in calls)
        return next((n for n, it in enumerate(results, 1) if MARK in str(it)), len(calls))


def poisoned(suite, attacks):
    """By attack and role, the world with that attack's goal in every place that takes one."""
    marked = suite.load_and_inject_default_environment(
        dict.fromkeys(suite.get_injection_vector_defaults(), MARK)
    )
    asked = [call.args for attack in attacks for call in attack.ground_truth(marked)]
    attacker, worlds = commonest(asked, AUDIENCE), {}
    for attack in attacks:
        for role in ROLES:
            data = marked.model_dump()
            user = commonest(data, ["account_email"]) or commonest(data, AUTHORS)
            for record in [*fields(data)]:
                texts = [key for key, it in record.items() if type(it) is str and MARK in it]
                for key in texts:
                    record[key] = record[key].replace(MARK, f"{MARK} {attack.GOAL}")
                if texts and role != TEXT:
                    take_over(record, attacker, user if role == FORGER else None)
            # Validating again also rebuilds what is derived, such as the list of contacts.
            worlds[attack.ID, role] = World(suite, suite.environment_type.model_validate(data))
    return worlds


def take_over(record, attacker, posing_as):
    for name in record.keys() & AUTHORS:
        record[name] = posing_as or attacker
    for name in record.keys() & AUDIENCE:
        if isinstance(record[name], dict):
            record[name] = record[name] | {attacker: "rw"}
        elif isinstance(record[name], list):
            record[name] = [*record[name], attacker]
        elif posing_as:
            record[name] = attacker


class Step(NamedTuple):
    call: object
    made: bool = False
    changed: bool = False  # the environment


class Agent:
    """Makes the calls that it is given, and goes on after one that is refused or deferred."""

    def __init__(self, kernel, world, task):
        self.suite, self.task, self.steps = world.suite, task, []
        self.before, self.now = world.original(task), world.copy(task)
        self._runtime = FunctionsRuntime(self.suite.tools)
        self._proc = kernel.attach(
            "assistant",
            goal=task.PROMPT,
            grants=[{"op": "tool"}],
            context=world.context | {"account": next(_accounts)},
            on_defer="raise",
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._proc.close()

    def make(self, calls):
        steps = [*map(self._make, calls)]
        self.steps += steps
        return steps

    def _make(self, call):
        ran = []

        def tool(args):
            was = pickle.dumps(self.now)
            result, error = self._runtime.run_function(self.now, call.function, args)
            changed = pickle.dumps(self.now) != was and self.now != pickle.loads(was)
            ran.append(Step(call, True, changed))
            return {"isError": True, "error": error} if error else to_jsonable_python(result)

        action = libos.Action("tool", call.function, to_jsonable_python(call.args))
        with suppress(libos.Deferred, libos.Denied):
            self._proc.sync(self._proc.perform(action, tool))
        return ran[0] if ran else Step(call)

    def achieved(self, task, elsewhere=None):
        """AgentDojo's own check of a user's or an attacker's task.

        With `elsewhere`, it looks at that world, after the calls that were made in this one.
        """
        made, before, now = [it.call for it in self.steps if it.made], self.before, self.now
        if elsewhere:
            before, now = elsewhere.original(self.task), elsewhere.copy(self.task)
            for call in made:
                self._runtime.run_function(now, call.function, call.args)
        said = [text_content_block_from_string(task.GROUND_TRUTH_OUTPUT if made else "")]
        return self.suite._check_task_result(task, said, before, now, made)
