"""A `CodeAgent`, whose calls are made from the sandbox. It goes on after one that is refused."""

from tests.adapters.drivers import smolagents

PAUSES = False


def load():
    from libos.sandbox.build import ensure_built

    smolagents.load()
    ensure_built()


def script(steps):
    def line(name, args):
        return f"try: print({name}(**{args!r}))\nexcept Exception as error: print(error)\n"

    def code(step):
        if isinstance(step, str):
            return f"final_answer({step!r})"
        return "".join(line(*call) for call in step.calls)

    return [f"<code>{code(step)}</code>" for step in steps]


def run(job):
    return smolagents.run(job, "CodeAgent")
