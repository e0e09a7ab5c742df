"""The server that runs detached processes."""

import libos
from libos.cli.commands import app, command
from libos.cli.output import emit, is_json, tell
from libos.cli.rendering import local_time, one_line


@command(app)
def serve() -> None:
    """Run detached processes, wake sleepers, and take up what a crash left."""
    import asyncio
    import gc
    import signal
    import time

    from libos.cli.diagnostics import listening

    gc.set_threshold(1000)  # `main` put collecting off, but an evicted process is garbage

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
        serving = asyncio.ensure_future(kernel.serve_async(stop))
        await asyncio.sleep(0)
        if not serving.done():
            say(f"Serving the store at {kernel.home}.", style="bold")
        await serving

    with libos.Kernel() as kernel, listening(say, routine=True):
        asyncio.run(main(kernel))
    say("Stopped. What is unfinished goes on under the next server.", style="bold")
