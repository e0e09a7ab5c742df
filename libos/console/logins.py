"""Who is logged in to the console. It is all in memory, so a restart logs everyone out.

A login has two halves. A browser sends the cookie to every port of the host, so any other local
server can learn it. The key is kept where only this origin can read it, and comes in a header,
which no other site can make a browser send. Neither half is of use alone.
"""

import secrets
import threading
import time
from dataclasses import dataclass, field
from hashlib import sha256

from libos import limits
from libos.console import auth
from libos.console.tokens import Holder
from libos.kernel.kernel import Kernel
from libos.kernel.people import who
from libos.kernel.protocol import Refused

READERS = ("auditor", "admin")
ANSWERERS = ("approver", "admin")
EVERYONE = ("approver", *READERS)


@dataclass
class Login:
    token: str | None
    """None for whoever started the server, by its link."""
    until: float
    holder_id: str = ""
    families: dict[str, bool] = field(default_factory=dict)
    """A cache of whether it may see each."""


class Logins:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._codes: dict[bytes, float] = {}
        self._open: dict[bytes, Login] = {}
        self._lock = threading.Lock()

    def code(self) -> str:
        """Good for one login."""
        code = secrets.token_urlsafe(24)
        self._codes[_digest(code)] = time.time() + limits.CONSOLE_LINK_SECONDS
        return code

    def enter(self, code: str, token: str) -> tuple[str, str]:
        """The cookie and the key."""
        if code and self._codes.pop(_digest(code), 0) < time.time():
            advice = "`agentctl console` prints a new one."
            raise Refused(401, "Unauthenticated", f"That link was used or has expired. {advice}")
        login = Login(None if code else token.strip(), time.time() + limits.CONSOLE_LOGIN_SECONDS)
        login.holder_id = self.holder(login).id
        halves = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        with self._lock:
            own = [at for at, it in self._open.items() if it.holder_id == login.holder_id]
            for at in own[: 1 - limits.CONSOLE_LOGINS]:
                del self._open[at]
            self._open[_digest(*halves)] = login
        return halves

    def find(self, cookie: str, key: str) -> Login:
        login = self._open.get(_digest(cookie, key))
        if login is None or login.until < time.time():
            raise Refused(401, "Unauthenticated", "Your login has ended." if key else "")
        return login

    def leave(self, cookie: str, key: str) -> None:
        with self._lock:
            self._open.pop(_digest(cookie, key), None)

    def holder(self, login: Login) -> Holder:
        """A token is checked again for every page."""
        if login.token is None:
            roles = ["auditor" if self._kernel.evidence else "admin"]
            return Holder("", who(None), roles, None, True, int(login.until * 1000), "live")
        if self._kernel.evidence:  # whoever made it chose its tokens
            raise Refused(401, "Unauthenticated", "Evidence takes no token. Open the link.")
        try:
            return auth.authenticate(self._kernel, login.token, EVERYONE)
        except Refused as error:
            if "Bearer" not in str(error):
                raise
            raise Refused(401, "Unauthenticated", "That is not a token of this store.") from None


def _digest(*secret: str) -> bytes:
    return sha256(ascii(secret).encode()).digest()
