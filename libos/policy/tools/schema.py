"""A JSON Schema of policy files, for editors. It knows their shape; the loader knows the rest."""

from typing import Any

from libos.capabilities.action import OPS
from libos.capabilities.arguments import BOUNDS
from libos.policy.includes import PACK, packs
from libos.policy.index import EFFECTS
from libos.policy.rules import SCORE
from libos.policy.terms import TERMS, WATCHED
from libos.policy.windows import SCOPES

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string", "minLength": 1}
_SCALAR: Schema = {"type": ["string", "number", "boolean", "null"]}
_NAME = {"pattern": "^[a-z0-9_-]{1,64}$"}
_DURATION = {"type": "string", "pattern": r"^ *([0-9]+(\.[0-9]+)? *([mM][sS]|[smhdwSMHDW]) *)+$"}
_WEIGHT = {"type": "number", "minimum": 0.001, "maximum": 1_000_000}
_MODE = {"enum": ["enforce", "shadow"]}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _either(*choices: Schema) -> Schema:
    return {"anyOf": [*choices]}


def _some(item: Schema, least: int = 1) -> Schema:
    return _either(item, {"type": "array", "items": item, "minItems": least})


def _optional(schema: Schema) -> Schema:
    return _either(schema, {"type": "null"})


def _object(properties: Schema, *required: str) -> Schema:
    needs = {"required": [*required]} if required else {}
    return {"type": "object", "properties": properties, "additionalProperties": False, **needs}


def _told(**keys: tuple[Schema, str]) -> Schema:
    return {key.rstrip("_"): {"description": text, **it} for key, (it, text) in keys.items()}


def _named(value: Schema) -> Schema:
    return _optional({"type": "object", "propertyNames": _NAME, "additionalProperties": value})


def schema() -> Schema:
    texts, values = _some(_TEXT), {"type": "array", "items": _SCALAR, "minItems": 1}
    test = {"eq": _SCALAR, "in": values, **{name: {"type": "number"} for name in BOUNDS}}
    test |= dict.fromkeys(("glob", "regex", "path", "url"), texts)
    plain = {"type": ["string", "number", "boolean"]}
    tests = _either(plain, values, {**_object(test), "minProperties": 1})
    clause = _told(
        op=(_some({"enum": [*OPS]}), "The kind of action."),
        target=(texts, "Patterns for what it acts on. Left out, everything."),
        except_=(texts, "Patterns taken out of `target`."),
        args=(_either(_ref("tests")), "Tests on its arguments, all of which must hold."),
        when=(_TEXT, "A CEL condition on op, target, args, context and now."),
        image=(texts, "Globs on the name of the acting image."),
        context=(_either(_ref("tests")), "Tests on the run's context."),
        labelled=(_either(texts, _object({"all": texts}, "all")), "The process has such a label."),
        stage=(texts, "The process is in one of these stages."),
        risk=({"type": "number", "exclusiveMinimum": 0}, "The risk score has reached this."),
        from_=(
            {"type": "object", "additionalProperties": texts, "minProperties": 1},
            "Each argument came, whole, from one of its sources.",
        ),
        after=(_either(_ref("after")), "The process has done such an action."),
        unless=(_some(_ref("unless")), "Exceptions."),
    )
    source = {key: clause[key] for key in WATCHED}
    done = source | _told(result=(_either(_TEXT, _ref("tests")), "Tests or CEL on its result."))
    over = _told(
        sum=(_TEXT, "An argument to add up. Left out, actions are counted."),
        bytes=(_TEXT, "An argument whose length is added up."),
        max=({"type": "number", "minimum": 0}, "The most that is allowed."),
        per=(_DURATION, "The window, such as 24h."),
        scope=({"enum": [*SCOPES]}, "Whose actions count. Left out, the store's."),
        by=(texts, "A limit for each value of context.NAME, args.NAME or target."),
    )
    quorum = {"role": _TEXT, "quorum": {"type": "integer", "minimum": 1}}
    asking = _told(
        approvers=(_either(_TEXT, _object(quorum, "role")), "Who may approve."),
        expires=(_DURATION, "How long an approval stays good."),
        remember=(
            _either({"type": "boolean"}, _some(_TEXT, 0)),
            "What a remembered approval fixes.",
        ),
    )
    rule = _told(
        id=(_TEXT, "A unique name."),
        effect=(
            {"enum": [*EFFECTS, SCORE]},
            "deny beats defer (ask a person), which beats permit.",
        ),
        over=(_object(over, "max", "per"), "Holds once a count or sum would pass a limit."),
        weight=(_WEIGHT, "Added to the risk score when the rule fires."),
        mode=(_MODE, "shadow takes it out of force, and logs what it would do."),
        reason=({"type": ["string", "null"]}, "Shown to the model or the approver."),
    )

    def only(effects: list[str], keys: list[str]) -> Schema:
        effect = {"properties": {"effect": {"enum": effects}}}
        return {"if": effect, "else": {"properties": dict.fromkeys(keys, False)}}

    after = _told(
        same=(
            _either(texts, {"type": "object", "additionalProperties": _TEXT}),
            "Arguments that the two actions share.",
        ),
        within=(_DURATION, "How long ago it may have been."),
        since=(_some(_object(done, "op"), 0), "Actions that wipe it out."),
    )
    trust = _told(
        fields=(texts, "The fields of the result to trust."), where=(_TEXT, "CEL on `item`.")
    )
    file = _either(
        {"enum": [PACK + name for name in packs()]}, {**_TEXT, "not": {"pattern": f"^{PACK}"}}
    )
    include = _either(
        file,
        _object({"file": file, "mode": _MODE}, "file"),
        _object({"pack": {"enum": packs()}}, "pack"),
    )
    top = _told(
        default=({"enum": [*EFFECTS]}, "The verdict when no rule fires. Left out, deny."),
        mode=(_MODE, "shadow takes the whole file out of force."),
        include=(_optional(_some(include, 0)), "Other files, and packs."),
        disable=(_optional(_some(_TEXT, 0)), "Ids of baseline or included rules to drop."),
        rules=({"type": ["array", "null"], "items": _ref("rule")}, "Their order doesn't matter."),
        labels=(_named(_optional(_some(_object(source, "op"), 0))), "Each label's sources."),
        quarantine=(
            _optional(_some(_TEXT, 0)),
            "The labels that a quarantined child keeps to itself.",
        ),
        trusted=(
            _named(_optional(_some(_object(done | trust, "op", "fields"), 0))),
            "Sources for `from`.",
        ),
        stages=(
            _named(_optional(_some(_object(done, "op"), 0))),
            "Each stage, with the actions that lead to it.",
        ),
        risk=(
            _object({"half_life": _DURATION, "denied": _WEIGHT}),
            "How the score decays, and what a refusal adds.",
        ),
        roles=(_named(texts), "Each role's members."),
        signers=(texts, "In the system policy, the keys that may sign policies."),
    )
    definitions = {
        "tests": {"type": "object", "additionalProperties": tests},
        "unless": {**_object({key: clause[key] for key in ("args", *TERMS)}), "minProperties": 1},
        "after": _object(done | after, "op"),
        "rule": {
            **_object(rule | clause | asking, "id", "effect", "op"),
            "allOf": [
                only(["defer"], [*asking]),
                only(["permit"], ["from"]),
                only(["deny", "defer", SCORE], ["over"]),
            ],
        },
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "libos policy"}
    return {**head, **_object(top), "type": ["object", "null"], "definitions": definitions}
