import signal
import subprocess
import tempfile
from pathlib import Path

from tests.cli.shell import AGENTCTL, PATIENCE, environment, until


class Server:
    """`agentctl serve`, from when it says that it is serving. Leaving the block kills it."""

    def __init__(self, cwd=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [AGENTCTL, "serve"], stderr=self._log, env=environment(), cwd=cwd
        )
        self.text = ""

    def __enter__(self):
        self.expect("Serving the store")
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        self._log.close()
        assert "Traceback" not in self.text

    def _read(self):
        self.text = Path(self._log.name).read_text()
        return self.text

    def expect(self, text):
        until(lambda: text in self._read() or self.process.poll() is not None)
        assert text in self.text

    def stop(self, how):
        self.process.send_signal(how)
        status = self.process.wait(PATIENCE)
        self._read()
        return status
