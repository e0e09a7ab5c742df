"""The API's JSON, which the server and a command's socket share."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json

from libos.documents import describe

API_BODY_BYTES = 4 * 2**20
API_DEPTH = 32


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


B = TypeVar("B", bound=Body)


class Refused(Exception):
    """An HTTP error."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status, self.body = status, {"kind": kind, "error": message}


def missing() -> Refused:
    """The same for what doesn't exist and for what the caller may not know of."""
    return Refused(404, "NotFound", "There is no such thing.")


def check_size(size: int) -> None:
    if size > API_BODY_BYTES:
        raise Refused(413, "TooLarge", f"A body can be {API_BODY_BYTES:,} bytes at most.")


def parse(raw: bytes, model: type[B]) -> B:
    """No body is an empty object."""
    try:
        data = json.loads(raw.decode("utf-8-sig").strip() or "{}", object_pairs_hook=_unique)
        level = [data]
        for _ in range(API_DEPTH + 1):
            if not (nested := [each for each in level if isinstance(each, dict | list)]):
                break
            level = [
                it for each in nested for it in (each.values() if type(each) is dict else each)
            ]
        if nested:
            raise RecursionError
        json.dumps(data, ensure_ascii=False, allow_nan=False).encode()  # NaN; a lone surrogate
        if not isinstance(data, dict):
            raise ValueError("it is not an object")
        return model.model_validate(data)
    except ValidationError as error:
        why = "; ".join(describe(each["loc"], each["msg"])[:200] for each in error.errors()[:5])
    except RecursionError:
        why = f"it is nested more than {API_DEPTH} deep"
    except ValueError as error:
        why = str(error)
    raise Refused(400, "BadInput", f"The request's JSON can't be used: {why}.")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Readers differ on which of two would count."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def dump(value: Any) -> bytes:
    return to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
