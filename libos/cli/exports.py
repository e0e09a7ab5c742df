"""`agentctl export`: the log for a SIEM, a tracing system or Prometheus."""

import os
from pathlib import Path
from typing import Annotated, Any

import libos
from libos.cli.arguments import AnyPid
from libos.cli.commands import command, group
from libos.cli.output import emit, tell, verbatim
from libos.cli.parameters import flag, option
from libos.cli.questions import asking
from libos.cli.rendering import to_json

export = group("export", "Send the log to a SIEM, a tracing system or Prometheus.")
Output = Annotated[str | None, option("FILE", "Append to this.", "-o")]
Cursor = Annotated[str | None, option("FILE", "Keeps how far it has got.")]
Follow = Annotated[bool, flag("Go on as records come.", "-f")]
Content = Annotated[bool, flag("With targets, arguments and results.")]
_HEADERS = "OTEL_EXPORTER_OTLP_HEADERS"


def _write(output: str | None, values: list[Any]) -> None:
    text = "".join(f"{to_json(value)}\n" for value in values)
    if output is None:
        return verbatim(text)
    from libos.audit.keys import sync_path

    try:  # opened each time, so that it can be rotated
        with open(os.open(output, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            size = os.fstat(file.fileno()).st_size
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * bool(torn) + text.encode())
        for path in (Path(output), Path(output).parent) if os.path.isfile(output) else ():
            sync_path(path)
    except OSError as error:
        raise libos.BadInput(f"{output} can't be written: {error.strerror}.") from None


@command(export)
def events(
    output: Output = None, cursor: Cursor = None, follow: Follow = False, content: Content = False
) -> None:
    """Print each record as a line of JSON."""
    with libos.Kernel() as kernel:
        for batch in kernel.events(cursor=cursor, follow=follow, content=content):
            _write(output, batch)


@command(export)
def spans(
    pid: AnyPid = None,
    output: Output = None,
    endpoint: Annotated[str | None, option("URL", "Send them to this OTLP/HTTP collector.")] = None,
    cursor: Cursor = None,
    follow: Follow = False,
    content: Content = False,
) -> None:
    """Print OpenTelemetry spans as OTLP: of a process's family, or of all."""
    from libos.kernel.exports import posting

    if endpoint is not None:
        url, headers = posting.parse("--endpoint", endpoint), _headers()
        url = url.copy_with(path="/v1/traces") if url.path == "/" else url
    with asking() as kernel:
        for request in kernel.spans(pid, cursor=cursor, follow=follow, content=content):
            if endpoint is not None:
                answer = posting.post(url, to_json(request).encode(), headers)
                if b"rejected" in answer:  # OTLP says not to send these again
                    tell(f"The collector says: {answer[:500].decode(errors='replace')}")
            if output is not None or endpoint is None:
                _write(output, [request])


def _headers() -> dict[str, str]:
    import re
    from urllib.parse import unquote

    headers = {}
    for pair in filter(str.strip, os.environ.get(_HEADERS, "").split(",")):
        if not (parts := re.fullmatch(r"([\w.-]+) *= *([ -~]+)", unquote(pair).strip(), re.ASCII)):
            raise libos.BadInput(f"{_HEADERS} takes NAME=VALUE pairs, with commas between them.")
        headers[parts[1]] = parts[2]
    return headers


@command(export)
def metrics() -> None:
    """Print Prometheus metrics."""
    with libos.Kernel() as kernel:
        text = kernel.metrics()
    emit({"metrics": text}, text)
