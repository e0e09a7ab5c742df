"""Announcing what waits for a person, with Standard Webhooks signatures."""

import hmac
import os
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from libos import limits
from libos.audit.keys import write_durably
from libos.errors import BadInput, LibosError, NetError
from libos.kernel.approvals import Request
from libos.kernel.exports import posting
from libos.kernel.exports.events import NAMED, timestamp
from libos.kernel.kernel import Kernel
from libos.kernel.protocol import dump

SECRET = "LIBOS_WEBHOOK_SECRET"


def _secret() -> bytes:
    with suppress(ValueError):
        key = b64decode(os.environ.get(SECRET, "").strip().removeprefix("whsec_"), validate=True)
        if len(key) >= 24:
            return key
    raise BadInput(
        f"A webhook is signed with {SECRET}, which needs at least 24 random bytes: "
        f"export {SECRET}=whsec_$(openssl rand -base64 32)"
    )


class Announcer:
    def __init__(self, kernel: Kernel, url: str, content: bool, say: Callable[[str], None]) -> None:
        self.kernel, self.content, self.say = kernel, content, say
        self.url, self.key = posting.parse("--webhook", url), _secret()
        name = f"webhook-{sha256(str(self.url).encode()).hexdigest()[:16]}"
        self.path = kernel._journal().store.home / name  # lists those that need no announcing
        self.sent = set(self.path.read_text(errors="replace").split() if self.path.exists() else ())
        self.retries: dict[str, tuple[float, float]] = {}  # by request: when, and the last wait
        self.stop = threading.Event()

    def run(self) -> None:
        size, trouble = -1, ""
        while not self.stop.wait(limits.EXPORT_POLL_SECONDS):
            try:
                journal = self.kernel._journal()
                now = journal.read(lambda log: log.tree.size, journal.log)
                if now != size or any(at <= time.monotonic() for at, _ in self.retries.values()):
                    self.announce()
                size, trouble = now, ""
            except (LibosError, OSError) as error:
                if trouble != (trouble := str(error)):
                    self.say(f"The webhook is held up. {error}")

    def announce(self) -> None:
        journal = self.kernel._journal()
        waiting = dict(
            journal.read(journal.store.query, "SELECT id, pid FROM requests ORDER BY id")
        )
        self.retries = {id: it for id, it in self.retries.items() if id in waiting}
        for id, pid in waiting.items():
            due, wait = self.retries.get(id, (0, 0.5))
            if id in self.sent or due > time.monotonic() or self.stop.is_set():
                continue
            try:
                for request in self.kernel.approvals(pid):
                    if request.id == id:
                        self.send(request)
            except NetError as error:
                wait = min(2 * wait, limits.WEBHOOK_RETRY_SECONDS)
                self.retries[id] = time.monotonic() + wait, wait
                self.say(f"{error} Request {id} will be announced again in {wait:g} s.")
            else:
                self.retries.pop(id, None)
                self.sent = {id, *self.sent} & waiting.keys()
                write_durably(self.path, "\n".join(self.sent).encode())

    def send(self, request: Request) -> None:
        shown = ["id", "pid", "name", "step", "kind", "op", "rules", "labels", "needs"]
        shown += ["target"] * (request.op in NAMED) + ["target", "args", "reason"] * self.content
        data = {name: getattr(request, name) for name in shown}
        body = dump({"type": "request.waiting", "timestamp": timestamp(request.time), "data": data})
        id, now = f"msg_{request.id}", str(int(time.time()))
        signature = b64encode(hmac.digest(self.key, f"{id}.{now}.".encode() + body, "sha256"))
        headers = {"id": id, "timestamp": now, "signature": f"v1,{signature.decode()}"}
        posting.post(self.url, body, {f"webhook-{name}": it for name, it in headers.items()})


@contextmanager
def announcing(
    served: Kernel, url: str, content: bool, say: Callable[[str], None]
) -> Iterator[None]:
    """On a connection of its own, so that it holds up no process."""
    served._journal().store.check_own()
    with Kernel(home=served.home, database=served.place.url) as kernel:
        announcer = Announcer(kernel, url, content, say)
        thread = threading.Thread(target=announcer.run, name="libos-webhook", daemon=True)
        thread.start()
        try:
            yield
        finally:
            announcer.stop.set()
            thread.join(1)  # a delivery that is cut short is made again by the next server
