"""`agentctl audit`: rotating the key, publishing heads, and a witness."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import libos
from libos.cli.arguments import read_file
from libos.cli.audit import audit
from libos.cli.commands import command
from libos.cli.output import emit, tell, verbatim
from libos.cli.parameters import argument, flag, option
from libos.cli.rendering import harmless

if TYPE_CHECKING:
    from libos.kernel.publishing import Publisher

WITNESS_PORT = 7421
Agent = Annotated[str | None, option("SOCKET", "Of the ssh-agent that is to sign.")]
SshKey = Annotated[Path | None, option("FILE", "The .pub file of its key.")]
Url = Annotated[str | None, option("URL", "A witness that cosigns the head.")]
WitnessKey = Annotated[str | None, option("FILE", "That witness's public key.")]


def outside_signer(agent: str | None, key: Path | None) -> Any:
    from libos.audit import ssh_agent

    if bool(agent) != bool(key):
        raise libos.BadInput("Give both --ssh-agent SOCKET and --ssh-key FILE.")
    return ssh_agent.outside(agent, key) if agent and key else None


@command(audit)
def rotate(
    ssh_agent: Agent = None,
    ssh_key: SshKey = None,
    in_store: Annotated[bool, flag("Stop using an ssh-agent.")] = False,
) -> None:
    """Go on under a new key, destroy the old one, and print the new public key."""
    from libos.kernel import custody

    outside = outside_signer(ssh_agent, ssh_key)
    with libos.Kernel() as kernel:
        journal = kernel._journal() if outside else kernel._existing()
        key = custody.rotate(journal, outside, in_store)
    emit({"key": key}, key)
    if journal.store.remote:
        tell(f"Other machines stop until they have a copy of {journal.store.home / 'key'}.")


def _publisher(file: Path | None, url: str | None, key: str | None) -> "Publisher":
    from libos.audit.witness import cosignatory
    from libos.kernel.publishing import Publisher

    return Publisher(file, url, None if key is None else cosignatory(read_file(key)))


@command(audit)
def publish(
    file: Annotated[Path | None, argument("FILE")] = None,
    witness: Url = None,
    witness_key: WitnessKey = None,
) -> None:
    """Put the latest head in a file, have a witness cosign it, or both. Prints it."""
    if not (file or witness):
        raise libos.BadInput("Name a FILE, a --witness URL, or both.")
    with libos.Kernel() as kernel:
        verbatim(harmless(_publisher(file, witness, witness_key).publish(kernel)))


@contextmanager
def publishing(
    file: Path | None, url: str | None, key: str | None, every: str, say: Callable[[str], None]
) -> Iterator[None]:
    """For `serve`: at the start, after each period, and at the end. A failure stops no agent."""
    import threading

    from libos.capabilities.durations import parse_duration

    seconds, stop = parse_duration(every) / 1000, threading.Event()
    if not (file or url or key):
        yield
        return
    publisher = _publisher(file, url, key)

    def run() -> None:
        last = False
        with suppress(libos.StoreError), libos.Kernel() as kernel:
            while True:
                try:
                    kernel._journal()
                    publisher.publish(kernel)
                except (libos.LibosError, OSError, ValueError) as error:
                    say(f"The head was not published. {error}")
                if last:
                    return
                last = stop.wait(seconds)

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@command(audit)
def witness(
    folder: Annotated[Path, argument("FOLDER", "For its key and its memory.")],
    log: Annotated[list[str], option("FILE", "A log's `audit key`.")],
    port: Annotated[int, option("N", "To listen on.", min=0, max=65535)] = WITNESS_PORT,
    host: Annotated[str, option("ADDRESS", "To listen on.")] = "127.0.0.1",
) -> None:
    """Be a C2SP tlog-witness: cosign these logs' heads, unless one is rolled back or forked."""
    from libos.audit.notes import Verifier
    from libos.audit.witness import listening

    keys = []
    for file in log:
        text = read_file(file)
        try:
            keys.append(Verifier.parse(text))
        except ValueError as error:
            raise libos.BadInput(f"{file}: {error}. See `agentctl audit key`.") from None
    with listening(folder, keys, host or "127.0.0.1", port) as server:
        key = str(server.witness.key)
        emit({"url": server.url, "key": key}, f"Witnessing at {server.url} as {key}")
        server.serve_forever()
