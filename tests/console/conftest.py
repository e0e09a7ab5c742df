import base64
import http.client
import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import libos

POLICY = Path(__file__).parents[2] / "examples/api/policy.yaml"


class Client:
    def __init__(self, url, holder, token):
        self.url, self.holder, self.token = url, holder, token

    def __call__(self, path, body=None, status=200, method=None, **headers):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=30)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        try:
            connection.request(
                method or ("GET" if body is None else "POST"), f"/v1/{path}", data, headers
            )
            response = connection.getresponse()
            answer = json.loads(response.read())
        finally:
            connection.close()
        assert status in (None, response.status), answer
        return answer if status else (response.status, answer)

    def pay(self, amount=5, status=200, to="a", **more):
        action = {"op": "tool", "target": "pay", "args": {"to": to, "amount": amount}}
        return self("actions", action | more, status)

    def redeem(self, decision, status=200, **other):
        claims = json.loads(base64.urlsafe_b64decode(decision["permit"].split(".")[1] + "=="))
        body = {"permit": decision["permit"], "digest": claims["digest"]}
        return self(f"actions/{decision['id']}/redeem", body | other, status)


@pytest.fixture
def kernel():
    with libos.Kernel(POLICY) as kernel:
        yield kernel


@pytest.fixture
def url(home):
    from libos.console import server

    with server.serving(home, server.listen("127.0.0.1", 0)) as url:
        yield url


@pytest.fixture
def client(kernel, url):
    """Makes a token with these roles, named after the first unless it is given a name."""
    from libos.console import tokens

    def client(*roles, name=None, lasts=600_000, **options):
        if "agent" in roles:
            options.setdefault("grants", [{"op": "tool", "target": "pay"}])
        return Client(url, *tokens.create(kernel, name or roles[0], roles, lasts, **options))

    return client


@pytest.fixture
def staged(tmp_path):
    """A kernel under the policy of scene.py."""
    from tests.console import scene

    with scene.open_kernel(tmp_path) as kernel:
        kernel._journal()
        yield kernel


@pytest.fixture
def console(staged):
    from libos.console import server, site

    with closing(site.Site(libos.Kernel())) as pages:
        with server.serving(None, server.listen("127.0.0.1", 0), site=pages) as url:
            yield SimpleNamespace(url=url, site=pages, link=lambda: pages.link(url))
