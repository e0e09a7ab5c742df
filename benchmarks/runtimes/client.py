"""A client of the API and the console, on one kept connection to loopback."""

import http.client
import json

import libos
from benchmarks.timing import expect
from libos.console import tokens
from libos.kernel.permits import digest

DAY = 86_400_000


def make_token(kernel, name, *roles, **options):
    return tokens.create(kernel, name, roles, DAY, **options)[1]


class Client:
    def __init__(self, port, token=None):
        self._connection, self._token = http.client.HTTPConnection("127.0.0.1", port), token
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def close(self):
        """The next request connects again."""
        self._connection.close()

    def fetch(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        self._connection.request(method or ("POST" if data else "GET"), path, data, self._headers)
        self._response = self._connection.getresponse()
        text = self._response.read().decode()
        if self._response.status != 200:
            raise AssertionError(f"{path} gave {self._response.status}: {text[-300:]}")
        return text

    def api(self, path, body=None, method=None):
        return json.loads(self.fetch(f"/v1/{path}", body, method))

    def log_in(self):
        self._headers["X-Libos-Key"] = ""
        self.fetch("/console/login", {"token": self._token})
        self._headers["X-Libos-Key"] = self._response.headers["X-Libos-Key"]
        self._headers["Cookie"] = self._response.headers["Set-Cookie"].partition(";")[0]

    def page(self, path, body=None):
        return self.fetch(f"/console/{path}", body)

    def permit(self, action: libos.Action, **more):
        decision = self.api("actions", action._asdict() | more)
        expect("the verdict", decision["verdict"], "permit")
        return decision

    def carry_out(self, action: libos.Action, result, **more):
        """As the agent, and then as the executor."""
        decision = self.permit(action, **more)
        path = f"actions/{decision['id']}"
        self.api(f"{path}/redeem", {"permit": decision["permit"], "digest": digest(action)})
        expect("the outcome", self.api(f"{path}/outcome", {"result": result})["status"], "ok")
