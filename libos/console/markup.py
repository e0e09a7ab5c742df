"""HTML, in which any text stays text and shows all its characters. Only `h` makes markup."""

import time
from collections.abc import Iterable, Mapping
from html import escape
from itertools import islice
from typing import Any
from urllib.parse import urlencode

from libos import limits
from libos.console.visible import runs, spelt


class Html(str):
    """Text that is markup already."""


def h(tag: str, *children: Any, **attributes: Any) -> Html:
    """`tag` can end in classes, as `p.note`. None and False are left out; lists are flattened."""
    name, *classes = tag.split(".")
    given = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{"" if it is True else escape(str(it))}"'
        for key, it in given.items()
        if it is not None and it is not False
    )
    end = "" if name in ("input", "path", "circle") else f"{join(children)}</{name}>"
    return Html(f"<{name}{written}{'>' if end else '/>'}{end}")


def join(child: Any) -> Html:
    if isinstance(child, Html):
        return child
    if child is None or child is False:
        return Html()
    if isinstance(child, str):
        return Html("".join(escape(run) if plain else _marked(run) for plain, run in runs(child)))
    return Html("".join(map(join, child))) if isinstance(child, Iterable) else join(str(child))


def _marked(run: str) -> Html:
    return h("mark", " ".join(f"U+{ord(char):04X}" for char in run), title="Hidden characters")


def link(text: Any, path: str, tag: str = "a", /, current: bool = False, **query: Any) -> Html:
    asked = urlencode({key: it for key, it in query.items() if it}, errors="replace")
    return h(tag, text, href=f"#{path}{'?' * bool(asked)}{asked}", aria_current=current and "page")


def word(text: str, most: int | None = None) -> Html:
    """A name, path or command, with its characters in the order that they are stored in."""
    shown = text[: most or limits.CONSOLE_WHOLE_CHARS]
    return h("code", shown, shown != text and h("span.more", "…"))


def badge(text: str, kind: str = "") -> Html:
    kind = kind or text
    return h(f"span.badge.{kind if kind.isalpha() else 'other'}", text)


def when(milliseconds: int) -> Html:
    """The browser rewrites it in its own time zone."""
    text = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(milliseconds / 1000))
    return h("time", text, datetime=text)


def prose(text: str, most: int | None = None, tag: str = "div.prose") -> Html:
    shown = text[: most or limits.CONSOLE_WHOLE_CHARS]
    left = len(text) - len(shown)
    return h(tag, shown, left > 0 and h("span.more", f"… {left:,} more characters"))


def fits(it: Any) -> bool:
    """Whether all of it is shown, unless less is asked for."""
    try:
        return len(repr(it)) <= limits.CONSOLE_WHOLE_CHARS
    except ValueError:  # an integer with too many digits
        return False


def value(it: Any, most: int | None = None, depth: int = 0) -> Html:
    """Any recorded value. Text is in a box, so that "5" can't pass for 5, nor a line for a key.

    What lies deep is written as a literal, since more columns would leave it no room.
    """
    least = limits.CONSOLE_CHARS // 10
    if not (most or depth or fits(it)):
        most = limits.CONSOLE_WHOLE_CHARS // 10
    if isinstance(it, str):
        return prose(it, most, "span.text")
    has_room = depth < limits.CONSOLE_DEPTH and (not most or most > least)
    if isinstance(it, dict | list | tuple) and it and has_room:
        pairs = it.items() if isinstance(it, dict) else enumerate(it)
        shown = [*islice(pairs, most and limits.CONSOLE_ENTRIES)]
        most = most and max(most // len(shown), least)
        rows = [
            (h("dt", _key(key, most)), h("dd", value(item, most, depth + 1))) for key, item in shown
        ]
        left = len(it) - len(shown)
        return h("dl.value", rows, left > 0 and h("dt.more", f"… {left:,} more"))
    try:
        text = {"None": "null", "True": "true", "False": "false"}.get(text := repr(it), text)
    except ValueError:  # an integer with too many digits
        text = hex(it) if isinstance(it, int) else "(too large to show)"
    return prose(text, most, "span.literal")


def _key(key: Any, most: int | None) -> Any:
    bare = isinstance(key, str) and key.isascii() and key.isidentifier() and key[:most] == key
    return key if bare else value(key, most, limits.CONSOLE_DEPTH)


def facts(rows: Mapping[str, Any]) -> Html:
    return h("dl.facts", [(h("dt", name), h("dd", it)) for name, it in rows.items() if it])


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> Html:
    head = h("thead", h("tr", [h("th", name, scope="col") for name in header]))
    body = h("tbody", [h("tr", [h("td", cell) for cell in row]) for row in rows])
    return h("div.table", h("table", head, body))


def patch(text: str, most: int | None = None) -> Html:
    """The first `most` lines of a unified diff."""
    kinds = {"+": "span.added", "-": "span.removed", "@": "span.hunk"}
    lines = text.removesuffix("\n").split("\n")
    width = most and limits.CONSOLE_CHARS
    rest = [prose(line or " ", width, kinds.get(line[:1], "span")) for line in lines[2:][:most]]
    if (left := len(lines) - 2 - len(rest)) > 0:
        rest.append(h("span.more", f"… {left:,} more lines"))
    return h("pre.patch", [h("span.file", line) for line in lines[:2]], rest)


def field(label: str, name: str, given: Any = "", **attributes: Any) -> Html:
    return h("label", label, h("input", name=name, value=spelt(str(given or "")), **attributes))


def choice(label: str, name: str, given: str, options: Iterable[str]) -> Html:
    listed = [h("option", it or "any", value=it, selected=it == given) for it in ("", *options)]
    return h("label", label, h("select", listed, name=name))


def editor(label: str, name: str, text: str, **attributes: Any) -> Html:
    return h("label", label, h("textarea", Html(f"\n{escape(text)}"), name=name, **attributes))
