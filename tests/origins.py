"""Routes that make a loopback server a git remote, a Python index or an npm registry."""

import hashlib
import io
import json
import subprocess
import tarfile
import zipfile

COMMIT = "git add . && git -c user.name=a -c user.email=a@b.example commit -qm first"


def git_remote(folder):
    """Serves git a repository at /repo that has a file `greeting`, and anyone else that file."""
    script = f"git init -q source && cd source && echo hello > greeting && {COMMIT}"
    subprocess.run(f"{script} && git update-server-info", shell=True, cwd=folder, check=True)

    def route(request):
        name = request.path.partition("?")[0].removeprefix("/repo").lstrip("/")
        path = folder / "source" / (f".git/{name}" if name else "greeting")
        request.reply(path.read_bytes()) if path.is_file() else request.reply(status=404)

    return route


def python_index(server):
    """With one package, `tiny`, whose ANSWER is 42."""
    wheel, path = io.BytesIO(), "/tiny/tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("tiny.py", "ANSWER = 42")
        files.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        files.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        files.writestr("tiny-1.dist-info/RECORD", "")
    link = f'<!DOCTYPE html><a href="{path}">tiny</a>'.encode()
    server.routes["/tiny/"] = lambda request: request.reply(link, content_type="text/html")
    server.routes[path] = lambda request: request.reply(wheel.getvalue())


def npm_registry(server, url):
    """With one package, `tiny`, which exports 42."""
    archive, package = io.BytesIO(), {"name": "tiny", "version": "1.0.0"}
    texts = {"package.json": json.dumps(package), "index.js": "module.exports = 42"}
    with tarfile.open(fileobj=archive, mode="w:gz") as files:
        for name, text in texts.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            files.addfile(entry, io.BytesIO(text.encode()))
    data = archive.getvalue()
    dist = {"tarball": f"{url}/tiny/a.tgz", "shasum": hashlib.sha1(data).hexdigest()}
    listing = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {**package, "dist": dist}}}
    server.routes["/tiny"] = lambda request: request.reply(json.dumps(listing).encode())
    server.routes["/tiny/a.tgz"] = lambda request: request.reply(data)
