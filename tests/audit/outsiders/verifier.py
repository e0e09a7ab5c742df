"""A verifier of bundles, written from docs/formats.md. It imports nothing of libos."""

import json
from base64 import b64decode
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


class Refused(Exception):
    pass


def need(condition, what):
    if not condition:
        raise Refused(what)


def open_note(note, key):
    name, id, public = key.split("+", 2)
    text, _, signatures = note.rpartition("\n\n")
    for line in signatures.splitlines():
        _, signer, signature = line.split(" ")
        if signer == name and (raw := b64decode(signature))[:4].hex() == id:
            checker = Ed25519PublicKey.from_public_bytes(b64decode(public)[1:])
            try:
                checker.verify(raw[4:], f"{text}\n".encode())
            except InvalidSignature:
                break
            return f"{text}\n"
    raise Refused("signature")


def root_from(leaf, index, size, proof):
    """RFC 9162, section 2.1.3.2."""
    node, last = sha256(b"\0" + leaf).digest(), size - 1
    need(0 <= index < size, "position")
    for sibling in (proof[at : at + 32] for at in range(0, len(proof), 32)):
        need(last, "proof too long")
        if index & 1 or index == last:
            node = sha256(b"\1" + sibling + node).digest()
            while index and not index & 1:
                index, last = index >> 1, last >> 1
        else:
            node = sha256(b"\1" + node + sibling).digest()
        index, last = index >> 1, last >> 1
    need(not last, "proof too short")
    return node


def verify(data, key):
    """Returns the leaves by position."""
    first, *middle, last, nothing = data.split(b"\n")
    need((first, last, nothing) == (b"libos bundle 1", b"end", b""), "frame")
    head, *lines = map(json.loads, middle)
    origin, size, root = head["head"].split("\n")[:3]
    records = [line for line in lines if "record" in line]
    leaves = {line["record"]: json.loads(line["leaf"]) for line in records}
    need([line["record"] for line in records] == sorted(leaves), "order")
    for line in records:
        found = root_from(
            line["leaf"].encode(), line["record"], int(size), b64decode(line["proof"])
        )
        need(found == b64decode(root), "inclusion")

    for position, leaf in leaves.items():
        if leaf["kind"] == "key" and leaf["was"] == key:
            handover = f"libos key rotation v1\n{position}\n{leaf['key']}\n"
            need(open_note(leaf["handover"], key) == handover, "handover")
            key = leaf["key"]
    need(open_note(head["head"], key) and origin == key.split("+")[0], "origin")

    export = leaves.get(int(size) - 1, {})
    need(export.get("kind") == "export", "export")
    shares = export["processes"]
    stated = {*export["keys"], int(size) - 1}
    for pid, share in shares.items():
        own = [position for position, leaf in leaves.items() if leaf.get("pid") == pid]
        need([leaves[at]["seq"] for at in own] == [*range(len(own))], "gap")
        need(own[-1:] == [share["last"]], "end")
        stated.update(own)
    need(stated == leaves.keys(), "records")

    for line in records:
        leaf = leaves[line["record"]]
        share = shares.get(leaf.get("pid"), {"text": -1, "terms": 0})
        terms = share["terms"] and leaf["kind"] in ("start", "fork", "own", "grant", "restrict")
        if "payload" not in leaf or not (line["record"] <= share["text"] or terms):
            need("payload" not in line and "erased" not in line, "extra payload")
        elif "erased" in line:
            order = leaves.get(line["erased"], {})
            need(order.get("kind") == "erase" and order["pid"] == leaf["pid"], "erasure")
            need(order["seq"] > leaf["seq"] and leaf["kind"] != "erase", "erasure")
        else:
            need(
                sha256(b64decode(line.get("payload", ""))).hexdigest() == leaf["payload"], "payload"
            )

    listing, *blobs = lines[len(records) :]
    need(sha256("".join(listing["blobs"]).encode()).hexdigest() == export["blobs"], "list")
    need([sha256(b64decode(it["blob"])).hexdigest() for it in blobs] == listing["blobs"], "blobs")
    return leaves
