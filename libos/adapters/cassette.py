"""A store's records as a YAML file that can be read and committed: no key, seal or workspace."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from libos.audit.store import FORMAT
from libos.audit.values import freeze, thaw
from libos.errors import BadInput, LibosError
from libos.kernel import index
from libos.kernel.journal import Journal
from libos.kernel.state import State, fold_state

_FROZEN = "!frozen"  # bytes, shown as the value that they hold


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _Loader(yaml.SafeLoader):
    pass


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list):
        return all(map(_is_plain, [*value, *value.values()] if type(value) is dict else value))
    return type(value) in (str, int, float, bool, bytes, type(None))


def _bytes(dumper: _Dumper, data: bytes) -> yaml.Node:
    with suppress(Exception):  # most bytes are no frozen value
        value = thaw(data)
        if type(value) in (dict, list, str) and _is_plain(value) and freeze(value) == data:
            node = dumper.represent_data(value)
            node.tag = _FROZEN
            return node
    return dumper.represent_binary(data)


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, None if text.isprintable() else '"'
    )


def _frozen(loader: Any, node: yaml.Node) -> bytes:
    if isinstance(node, yaml.ScalarNode):
        return freeze(node.value)
    is_list = isinstance(node, yaml.SequenceNode)
    return freeze((loader.construct_sequence if is_list else loader.construct_mapping)(node, True))


_Dumper.add_representer(bytes, _bytes)
_Dumper.add_representer(str, _text)
_Loader.add_constructor(_FROZEN, _frozen)


def dump(value: Any, flow: bool | None = False) -> str:
    style: Any = {"default_flow_style": flow, "sort_keys": False, "allow_unicode": True}
    return str(yaml.dump(value, Dumper=_Dumper, width=100, **style))


def save(journal: Journal, file: Path) -> None:
    def read(_: None) -> list[Any]:
        records = []
        for position, leaf in [*journal.log.scan()][1:]:  # the first names the store's key
            payload = [freeze(journal.log.read(position)[1])] if leaf.pop("payload", None) else []
            records.append([leaf, *payload])
        return records

    text = dump({"format": FORMAT, "records": journal.read(read)}, flow=None)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.with_suffix(".new").write_text(text, encoding="utf-8")
    os.replace(file.with_suffix(".new"), file)


def restore(journal: Journal, file: Path) -> list[State]:
    """Into an empty store, where each record gets the position that it had. Oldest first."""

    def write(records: list[Any]) -> list[State]:
        log, last = journal.log, dict[str, int]()
        for leaf, *payload in records:
            pid = leaf.get("pid")
            last[pid] = log.append(leaf, payload[0] if payload else None, last.get(pid))
        states = [
            fold_state(log, lambda it: log.chain(last[it]), pid) for pid in filter(None, last)
        ]
        for state in states:
            index.insert(journal.store, state)
        return states

    try:
        document = yaml.load(file.read_bytes(), _Loader)
        if document["format"] != FORMAT:
            raise ValueError("another version of libos made it")
        return journal.write(write, document["records"])
    except (yaml.YAMLError, LibosError, LookupError, TypeError, ValueError) as error:
        why = " ".join(str(error).split())
        raise BadInput(
            f"{file} is not a recording that can be replayed ({why}). "
            "Restore it, or run `pytest --libos-record`."
        ) from None
