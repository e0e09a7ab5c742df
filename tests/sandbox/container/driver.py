"""Run one command as whoever runs this script. The spec and the result are pickled files."""

import os
import pickle
import sys
import tempfile
from pathlib import Path

from libos.errors import SandboxError
from libos.memory.removal import remove
from libos.sandbox.container.command import Command
from libos.sandbox.container.spec import Spec


def greet(connection):
    name = connection.makefile("rb").readline()
    connection.sendall(b"%d greets %s" % (connection.getsockname()[1], name))


def main(request):
    fields = pickle.loads(request.read_bytes())
    fields["listeners"] = dict.fromkeys(fields.pop("ports", ()), greet)
    scratch = Path(tempfile.mkdtemp(dir=request.parent))
    try:
        result = Command(Spec(scratch=scratch, **fields)).run()
    except SandboxError as error:
        result = error
    remove(scratch)
    assert not scratch.exists()
    Path(f"{request}.result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    os.umask(0o022)
    main(Path(sys.argv[1]))
