"""An agent's image names an OCI image, and its commands are transactions there too."""

import pytest

from tests import loopback
from tests.cli.shell import agentctl
from tests.needs import needs_podman

pytestmark = [needs_podman, pytest.mark.slow]
names, serve = loopback.names, loopback.serve


def test_an_image_runs_in_podman_on_its_branch_behind_the_proxy(
    project, users, images, serve, monkeypatch
):
    sandbox, server = images(users(None)), serve()
    monkeypatch.chdir(project)
    (project / ".env").write_text("hidden")
    (project / "old").touch()
    (project / "job.sh").write_text(
        f"exec 3<>/dev/tcp/127.0.0.1/{server.port}; printf 'GET /hi HTTP/1.0\\r\\n\\r\\n' >&3\n"
        "head -c 12 <&3 > status; rm old; ls -A; test ! -e /usr/bin"
    )
    (project / "agent.yaml").write_text(
        f"command: [bash, job.sh]\nsandbox: {{image: '{sandbox.image}', runtime: runc}}\n"
        f"grants: [{{op: [fs.read, fs.write]}}, {{op: net, target: '{server.url}'}}]"
    )
    assert agentctl("run", "agent.yaml", "--apply").stdout == "agent.yaml\njob.sh\nstatus\n"
    assert ((project / "status").read_text(), server.seen[0].path) == ("HTTP/1.1 200", "/hi")
    assert sorted(path.name for path in project.iterdir()) == [
        *(".env", "agent.yaml", "job.sh", "status")
    ]
    options = ["--image", sandbox.image, "--runtime", "runc"]
    assert agentctl("exec", *options, "sh", "-c", "pwd; exit 4", status=4).stdout == f"{project}\n"
    assert f"podman, image {sandbox.image}" in agentctl("doctor", *options).stdout
