"""In place of a connection: bytes to read, a few at a time, and a note of what is written."""


class Recorded:
    def __init__(self, incoming=b"", size=65536):
        self.incoming, self.size, self.sent = incoming, size, b""

    def recv(self, most):
        most = min(most, self.size)
        data, self.incoming = self.incoming[:most], self.incoming[most:]
        return data

    def sendall(self, data):
        self.sent += data

    def settimeout(self, seconds):
        pass
