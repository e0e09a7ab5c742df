"""A pattern and a command line: no command hides from a rule. No line is ever run."""

import re
import shlex

from libos.capabilities.commands import parts
from libos.capabilities.targets import outline
from libos.capabilities.words import HOLE
from libos.policy.clues import Clues
from tests.fuzz.globs import shapes_of
from tests.fuzz.mutations import fields, of_text

SEEDS = [
    b"git push --force\ngit -C . push -f origin 'main' && echo \"$(date) ${x:-`id`}\" >log",
    b'ls -l\nfor f in *.txt; do if [ -f "$f" ]; then ls -l $f | wc; fi; done',
    b"make\nA=1 env -i B=2 timeout 5 nice -n 1 sh -c 'make all; eval \"make x\"'",
    b"cat\nf() { cat <<EOF\n$(head a)\nEOF\n}; f; case $1 in a|b) sort;; *) uniq;; esac",
    b"wc\nfind . -name '*.py' -exec wc -l {} + | xargs -I X diff X <(cat a) 2>&1",
    b"true\nx=(a b); ((n = 1 + 2)); [[ $n -eq 3 ]] && export PATH=a; trap 'id' EXIT",
    b"A=1 tar -xf\nA=1 tar  -x\\f \"a b\" 'c'd",
]
WORDS = "if then fi do done for in eval exec command env sudo time ! {} -c"
mutate = of_text(
    [
        *" \n\t;&|()<>{}[]'\"`\\$#!=*~-\r\xa0",
        "\\\n",
        "$(",
        "${",
        "$((",
        "<<",
        "<<-",
        "$'",
        "&&",
        ";;",
    ]
    + [f" {it} " for it in WORDS.split()]
    + ["bash -c ", "sh -c ", "xargs ", "-exec ", "export ", "function ", "A=", "EOF", "$@", "--"]
)
PLAIN = re.compile(r"""(?:[\w./,:@%+ \t-]|'[^']*'|"[^"$`\\]*"|\\[^\n])*+""", re.ASCII)


def meanings(line):
    return {(it.unknown or tuple(word.value for word in it.words), str(it)) for it, _ in line}


def needed(line):
    return [(it, False) for it, incidental in parts(line, {}) if not incidental]


def check(data):
    pattern, line = fields(data, 2)
    found = parts(line, {})
    assert needed(line), "every line needs a grant"
    for shape in shapes_of("command", pattern):
        for command, _ in found:
            if shape.pattern.matches(command) and not command.unknown:
                assert Clues([(shape.pattern, 1)]).candidates(outline("command", command))
    if narrow_and_wide := [*shapes_of("command", pattern)]:
        narrow, wide = (it.pattern for it in narrow_and_wide)
        assert all(wide.matches(it) for it, _ in found if narrow.matches(it))
    for command, _ in needed(line):  # a record's target is judged again by `replay --policy`
        again = parts(str(command), {})
        if command.unknown:
            assert any(it.unknown for it, _ in again), command
        else:
            assert meanings([(command, False)]) <= meanings(again), command
    if PLAIN.fullmatch(line) and HOLE not in line:
        words = ("program", *shlex.split(line))
        assert [it for it, _ in meanings(parts(f"program {line}", {}))] == [words]
    if not any(it.unknown for it, _ in found):
        for wrapped in (f"bash -c {shlex.quote(line)}", f"first; eval {shlex.quote(' ' + line)}"):
            inside = parts(wrapped, {})
            if not any(it.unknown for it, _ in inside) and not line.startswith(("-", "+")):
                assert meanings(found) - {((":",), ":")} <= meanings(inside), wrapped
        if "<<" not in line:
            after = parts(f"{line}\n\nlast", {})
            assert any(it.unknown or it == "last" for it, _ in after)
