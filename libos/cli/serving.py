"""The server that runs detached processes, and answers the API and the console."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

import libos
from libos.cli.commands import app, command
from libos.cli.output import emit, is_json, tell
from libos.cli.parameters import flag, option
from libos.cli.rendering import local_time, one_line

API_PORT = 7420
_M_ARENA_MAX = -8


@command(app)
def serve(
    port: Annotated[
        int | None,
        option("N", f"The API's: {API_PORT}, or 0 for any.", min=0, max=65535),
    ] = None,
    host: Annotated[str, option("ADDRESS", "To listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, option("NAME", "A name that clients know it by.")
    ] = None,
    publish: Annotated[Path | None, option("FILE", "For the head.")] = None,
    witness: Annotated[str | None, option("URL", "To cosign the head.")] = None,
    witness_key: Annotated[str | None, option("FILE", "Its key.")] = None,
    publish_every: Annotated[str, option("TIME", "For either.")] = "1m",
    webhook: Annotated[str | None, option("URL", "Announce what waits for a person here.")] = None,
    webhook_content: Annotated[bool, flag("With its target and arguments.")] = False,
    ray: Annotated[str | None, option("HOST:PORT", "Run them on this Ray cluster's nodes.")] = None,
) -> None:
    """Run detached processes, take up what a crash left, and serve the API and console."""
    import asyncio
    import os
    import signal
    import time

    from libos.cli import hooking, keys
    from libos.cli.diagnostics import listening

    if os.environ.get("LIBOS_EVIDENCE"):
        return console(port or 0, host, allow_host)
    _prepare_to_last()

    def say(text: str, pid: str | None = None, style: str = "") -> None:
        now = time.time_ns() // 1_000_000
        if is_json():
            emit({"time": now, "pid": pid, "message": text})
        else:
            tell(f"{local_time(now)}  {one_line(text)}", style)

    async def main(kernel: "libos.Kernel") -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        signals = signal.SIGINT, signal.SIGTERM

        # Not the loop's own handler, or a program that blocks would hold off a second signal too.
        def shut_down(*_: object) -> None:
            for each in signals:
                signal.signal(each, signal.SIG_DFL)
            loop.call_soon_threadsafe(stop.set)

        for each in signals:
            signal.signal(each, shut_down)
        if ray is not None:
            from libos.cluster import driver

            return await asyncio.to_thread(driver.serve, kernel, ray, stop.is_set)
        serving = asyncio.ensure_future(kernel.serve_async(stop))
        await asyncio.sleep(0)
        if not serving.done():
            say(f"Serving the store at {kernel.place}.", style="bold")
        await serving

    with libos.Kernel() as kernel, listening(say, routine=True), ExitStack() as listeners:
        if kernel.evidence:  # nothing in it runs, and none of it is sent anywhere
            return console(port or 0, host, allow_host)
        if webhook is not None:
            from libos.console.webhook import announcing

            listeners.enter_context(announcing(kernel, webhook, webhook_content, say))
        # A listener is entered on this stack, and runs on a thread of its own.
        _listen(listeners, kernel.home, host, port, allow_host or [], say)
        listeners.enter_context(keys.publishing(publish, witness, witness_key, publish_every, say))
        listeners.enter_context(hooking.serving(kernel.home))
        asyncio.run(main(kernel))
    say("Stopped. What is unfinished goes on under the next server.", style="bold")


@command(app)
def console(
    port: Annotated[int, option("N", "0 for any.", min=0, max=65535)] = 0,
    host: Annotated[str, option("ADDRESS", "To listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, option("NAME", "A name that browsers know it by.")
    ] = None,
) -> None:
    """Serve only the console, and print a link that logs you in."""
    import signal

    _prepare_to_last()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as listeners:
        _listen(listeners, None, host, port, allow_host or [], tell)
        while True:
            signal.pause()


def _prepare_to_last() -> None:
    import ctypes
    import gc

    gc.set_threshold(1000)  # `main` put collecting off, but an evicted process is garbage
    # glibc gives each thread a heap, which keeps the most that the thread has ever needed.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def _listen(
    stack: ExitStack,
    home: Path | None,
    host: str,
    port: int | None,
    names: list[str],
    say: Callable[[str], None],
) -> None:
    """Several servers can share a store, so only a port that was asked for has to be free.

    Without a `home`, it is only the console.
    """
    import ipaddress
    import os

    host = "127.0.0.1" if host.lower() == "localhost" else host
    try:
        is_local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        raise libos.BadInput(f"--host takes an IP address, such as ::1, not {host!r}.") from None
    try:
        from libos.console import server, site
    except ModuleNotFoundError as error:
        why = f"as {error.name} is missing: pip install 'libos[server]'"
        if not home:
            raise libos.BadInput(f"There is no console, {why}") from None
        return say(f"There is no API or console, {why}")
    try:
        sock = server.listen(host, number := API_PORT if port is None else port)
    except OSError as error:
        why = f"Port {number} of {host} can't be used: {os.strerror(error.errno or 0)}."
        if port is not None:
            raise libos.BadInput(f"{why} Give another --port or --host.") from None
        return say(f"{why} So this server has no API. --port chooses another.")
    pages = stack.enter_context(closing(site.Site(libos.Kernel(home=home))))
    if pages.kernel.evidence:
        pages.kernel._journal()  # which checks it
    url = stack.enter_context(server.serving(home, sock, names, pages))
    if not home:
        emit({"link": (link := pages.link(url))}, link)
        say("Open that link: it logs you in, once. Ctrl-C stops the console.")
    else:
        say(f"The API is at {url}")
        if os.isatty(2) and not is_json():  # others may read a log, and the link makes an admin
            say(f"The console is there too. This link logs you in, once: {pages.link(url)}")
        else:
            say("The console is there too, for a token. `agentctl console` needs none.")
    if not is_local:
        say("It speaks plain HTTP. Let other machines reach it only through a proxy with TLS.")
