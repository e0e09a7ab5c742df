"""A tool gets the arguments that it was called with, or it isn't called."""

import pytest
from pydantic import BaseModel, Field, SecretStr

import libos


class Patch(BaseModel):
    name: str | None = None
    email: str | None = "none@example.com"
    tags: list[str] = []


class Longer(Patch):
    extra: int = 1


class Login(BaseModel):
    password: SecretStr | None = None
    dry_run: bool = Field(False, exclude=True)


def test_unset_fields_stay_unset_and_rules_still_see_their_defaults(open_kernel):
    def update(patch: Patch) -> Patch:
        return patch

    rule = "{id: r, effect: permit, op: tool, args: {patch.email: none@example.com}}"
    with open_kernel(libos.Policy.parse(f"rules: [{rule}]")).attach("a") as proc:
        assert proc.guard(update)(Patch(name="x")).model_dump(exclude_unset=True) == {"name": "x"}
        (changed := Patch()).tags.append("in place")
        assert proc.guard(update)(changed).tags == ["in place"]


@pytest.mark.parametrize(
    "args",
    [
        {"patch": Longer(name="x")},
        {"login": Login(password="marker")},
        {"login": Login(dry_run=True)},
        {"secret": SecretStr("marker")},
    ],
)
def test_what_the_record_would_alter_is_refused(kernel, args):
    def act(
        patch: Patch | None = None, login: Login | None = None, secret: SecretStr | None = None
    ):
        raise AssertionError("it ran")

    with kernel.attach("a", [act]) as proc:
        with pytest.raises(libos.Unrecordable, match=f"^{next(iter(args))} can't be recorded"):
            proc.call_sync("act", **args)
