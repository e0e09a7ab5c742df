"""The limits of one command, as people write them: `10m`, `512MiB`, `none`."""

from libos import limits
from libos.capabilities.durations import parse_duration
from libos.errors import BadInput, BudgetExceeded, InvalidCall

UNLIMITED = 2**53 - 1
USUAL = {
    "time": limits.EXEC_SECONDS * 1000,
    "memory": limits.EXEC_MEMORY_BYTES,
    "processes": limits.EXEC_PROCESSES,
    "disk": limits.EXEC_DISK_BYTES,
    "output": limits.EXEC_OUTPUT_BYTES,
}


def allow(name: str, given: object, asked: object, budget: dict[str, int]) -> int:
    """What one call gets: what it `asked` for if the budget allows, else what its image gave."""
    usual = USUAL[name] if given is None else parse_limit(name, given)
    most = budget.get(f"exec.{name}", max(usual, USUAL[name] * limits.EXEC_RAISE))
    try:
        amount = min(usual, most) if asked is None else parse_limit(name, asked)
    except BadInput as error:
        raise InvalidCall(f"{error}.") from None
    if amount > most:
        raise BudgetExceeded(
            f"The budget allows a command a {name} limit of {show_limit(name, most)} at most. "
            f"An operator can raise it: `agentctl grant PID --budget exec.{name}=N`."
        )
    return amount


def parse_limit(name: str, value: object) -> int:
    """Milliseconds, bytes or a count. A bare number of `time` is seconds."""
    if name == "time" and isinstance(value, str):
        if not value.strip().replace(".", "", 1).isdecimal():
            return UNLIMITED if value.strip().lower() == "none" else parse_duration(value)
        value = float(value)
    if isinstance(value, str):
        from pydantic import ByteSize, TypeAdapter

        try:
            value = TypeAdapter(int if name == "processes" else ByteSize).validate_python(value)
        except ValueError:
            value = repr(value)
    most = limits.VALUE_BYTES // 4 if name == "output" else UNLIMITED // 1000
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= most:
        example = {"time": "90s, 10m or none", "processes": "256"}.get(name, "16MiB")
        bound = f", up to {most // limits.MIB}MiB" if name == "output" else ""
        raise BadInput(f"{value} is no limit of {name}; write it like {example}{bound}")
    return max(round(value * 1000 if name == "time" else value), 1)


def show_limit(name: str, amount: int) -> str:
    if name == "time":
        return "none" if amount == UNLIMITED else f"{amount / 1000:g}s"
    return str(amount) if name == "processes" else f"{amount / limits.MIB:g}MiB"
