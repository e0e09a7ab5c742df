"""What a line is split into, checked by example and against bash itself."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import time

import pytest

from libos import limits
from libos.capabilities.commands import INCIDENTAL, actions, parts


def needed(line):
    return [each.target for each in actions(line, {}) if INCIDENTAL not in each.args]


def unknown(line):
    return any(command.unknown for command, _ in parts(line, {}))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ls docs | wc -l && touch x", ["ls docs", "wc -l", "touch x"]),
        ("a; a\n(b) & { c; } || ! d", ["a", "b", "c", "d"]),
        ("a | b | c\nd -x 2>f", ["a", "b", "c", "d -x"]),
        ("a\n\\b # c", ["a", "b"]),
        ("git >out push 2>&1 \\\n  -f", ["git push -f"]),
        (">&-a b", ["a b"]),
        ("""'g'"i"\\t commit -m 'a; b' $'c'""", ["git commit -m 'a; b' c"]),
        ("if a; then b; elif c; then d; else e; fi", list("abcde")),
        ("for f in *.py $(a); do b $f; done", ["a", "b $f"]),
        ('while IFS= read -r x; do a "$x"; done < <(b)', ['a "$x"', "b"]),
        ("i=0; until [ $? -eq 1 ] || [[ $i -gt 2 ]]; do i=$((i + 1)); a; done", ["a"]),
        ("case $(a) in (x|y) b;; *) c;& z) esac", ["a", "b", "c"]),
        ("f() { a; }; f 1", ["a"]),
        ("(f() { a; }); f", ["a", "f"]),
        ("false && f() { a; }; f", ["a", "f"]),
        ("f() { a; }; unset f; f", ["a", "unset f", "f"]),
        ("a `b \\`c\\`` ${x:-`d`}", ["c", "b ${…}", "d", "a ${…} ${…}"]),
        ("a <<E | b\n  $(c) `d` \\$(e)\nE\nf", ["a", "b", "c", "d", "f"]),
        ("a <<-'E' <<F\n$(b)\n\tE\nx\\\nF\n$(c)\nF", ["a", "c"]),
        ("git commit -m \"$(cat <<'E'\nit's (done\nE\n)\"", ["cat", 'git commit -m "${…}"']),
        ("/usr/bin/env LANG=C timeout -k 1 5 nice -n 3 nohup bash -lc 'time a'", ["a"]),
        ("command eval 'exec a'; trap b EXIT", ["a", "b"]),
        ("sudo -u me a", ["sudo -u me a", "a"]),
        ("./sh -c a", ["./sh -c a", "a"]),
        ("env -i a", ["env -i a", "a"]),
        ("a | xargs -0 b; xargs -I% c %/d", ["a", "b ${…}", 'c "${…}"/d']),
        ("find src -exec a {} +", ["find src -exec a {} +", 'a src"${…}"']),
        ("set -euo pipefail; cd x && DIR=y; export CI=1; command -v a; echo; a", ["a"]),
        ("env PATH=. a", ["PATH=. a"]),
        ("export PATH=.; a", ["export PATH=.", "PATH=.", "a"]),
        ("read PATH; a", ['PATH="${…}"', "a"]),
        ("bash build.sh; bash --version", ["bash build.sh", "bash --version"]),
        ("sh -c 'echo hi'", ["echo hi"]),
        ("> file", [":"]),
        (["a", "b; c", "$d"], ["a 'b; c' '$d'"]),
        (["A=1", "b"], ["'A=1' b"]),
        (["sh", "-c", "a && b"], ["a", "b"]),
    ],
)
def test_each_command_is_found(line, expected):
    assert needed(line) == expected
    assert not unknown(line)


@pytest.mark.parametrize(
    "line",
    [
        *("$X a", '"$(a)" b', "/bin/r? x", "{a,b}", "r\\\nm", "$'\\x61'", "nice a=$x"),
        *("if a", "a 'b", "a &&", "a | | b", "a )", "a\0", "coproc a", "[[ a =~ ( ]] #) ]]; b"),
        *("a | sh", "bash -s x", "bash /dev/stdin", ". <(a)", 'sh -c "$X"', "eval $X", "xargs env"),
        *("env -S 'a b'", "timeout $T a", "find $D", "find . -exec {} ';'", "alias a=b", "su -c a"),
        *("x=$(a); b $((x))", "[[ $1 -eq 1 ]]", "a ${!x}", "a ${x@P}", "a[x]=1", "a >&$x"),
        *("printf -v PATH .", "test -v 'a[$(b)]'", "declare -n a=PATH", "BASH_ENV=x a"),
        *("sh -c '[[ a || b ]]'", "sh -c 'a &>f b'", "command export LANG=$x"),
    ],
)
def test_what_cannot_be_known_stays_unknown_in_its_action(line):
    assert unknown(line)
    assert any(map(unknown, needed(line)))


def test_the_caller_cannot_mark_a_command_incidental():
    assert actions("a", {"timeout": 1, INCIDENTAL: True}) == [("exec", "a", {"timeout": 1})]


@pytest.mark.parametrize("body", ["a $b " * 20_000, "it's `a` {\n" * 10_000], ids=["line", "lines"])
@pytest.mark.parametrize("delimiter", ["E", "'E'"])
def test_a_large_here_document_is_normal(delimiter, body):
    assert needed(f"a <<{delimiter}\n{body}\nE\nb") == ["a", "b"]


@pytest.mark.parametrize(
    "unit", ["(", "$(", '"${x:-', "$((", "a=(", "env ", "eval ", "{ ", "a ", "''", "\n", "f() "]
)
@pytest.mark.slow
def test_a_line_past_the_limits_is_unknown(unit):
    assert unknown(unit * (limits.COMMAND_CHARS // len(unit) - 1) + "a")


def test_too_long_a_line_and_too_many_commands_are_unknown():
    assert unknown("a" * limits.COMMAND_CHARS + "a")
    assert unknown(";".join(f"a{n}" for n in range(limits.COMMAND_PARTS + 1)))
    assert unknown("find . " + "-exec a " * 5000 + "';'")


STUBS = [f"p{n}" for n in range(40)]
# P is a program, F a function, C a simple command, S a script, Q one in quotes and W a word.
SCRIPTS = [
    *("C", "C", "S; S", "S\nS", "S && S", "C || S", "C | C", "C & S", "( S )", "{ S; }", "! C"),
    *("if S; then S; else S; fi", "for v in W W; do S; done", "while S; do break; done", "time C"),
    *("case W in x) S;; *) S;; esac", "F() { S; }; F", "function F { S; }; F", "v=W; C", "v=(W)"),
    *("[[ W == W ]] || C", "[ W = W ] || C", "sh -c Q", "bash -ec Q", "eval Q", "trap Q EXIT"),
    *("echo Q | sh", "echo x | xargs C", "echo x | xargs -I{} C", "find . -maxdepth 0 -exec C \\;"),
    *("C <<E\n W\nE\nC", "C <<'E'\nW\nE\nC", "C <<-E && C\n\tW\n\tE\nC", "C <<< W", "C # W\nC"),
    *("v=P; $v", "v='a[$(P)]'; echo $((v))", "v='a[$(P)]'; [[ v -eq 1 ]]", "export v=W"),
]
COMMANDS = [
    *("P", "P W", "P W W", "'P'", "\\P", "v=W P", "P >o W", "2>&1 P", "P \\\n W", "env v=1 C"),
    *("timeout 5 C", "nice -n 1 C", "nohup C", "command C", "stdbuf -oL C", "echo W", "../bin/P"),
]
WORDS = [
    *("x", "-f", "'a b'", '"a;b"', "$v", '"$v"', "$( S )", '"$( S )"', "`C`", '"`P`"', "<( S )"),
    *("${u:-W}", '"${u:-W}"', "${v#W}", "$((1 + 2))", "$'a\\'b'", "\\#", "a#b", "{a,b}", "WW", "Q"),
]
NOISE = [*"'\"\\`$(){}#;&|<>\n\t =!-[]", "\\\n", "$(", "<<E", "\nE\n", "é", "\r"]


def generate(rng, template, depth):
    function = f"fn_{rng.getrandbits(32)}"  # a name used twice could recurse

    def fill(char):
        if char == "F":
            return function
        if char == "P":
            return rng.choice(STUBS)
        if char == "Q":
            return "'" + generate(rng, "S", depth - 1).replace("'", "'\\''") + "'"
        choices = {"S": SCRIPTS, "C": COMMANDS, "W": WORDS}.get(char)
        if not choices:
            return char
        return generate(rng, rng.choice(choices if depth > 0 else choices[:2]), depth - 1)

    # The other capitals in the templates are left as they are.
    return "".join(map(fill, template))


def lines(seed, count):
    """Some are damaged at random, to find where the reader and bash disagree."""
    rng = random.Random(seed)
    for _ in range(count):
        line = generate(rng, "S", rng.randint(1, 4))
        could_loop = any(word in line for word in ("while", "fn_"))
        for _ in range(0 if could_loop else rng.choice([0, 0, 1, 2, 3])):
            at = rng.randrange(len(line) + 1)
            line = line[:at] + rng.choice(["", *NOISE]) + line[at + (rng.random() < 0.3) :]
        yield line


def run_bounded(line, folder, env, seconds=20):
    """Root ignores the limit on processes, so FUNCNEST bounds recursion too."""
    capped = 'ulimit -t 5 -v 1048576 -f 1024 -c 0; ulimit -u 4096; exec "$BASH" -c "$1"'
    with subprocess.Popen(
        [shutil.which("bash"), "-c", capped, "bash", line],
        cwd=folder,
        env={**env, "FUNCNEST": "8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,  # its end says that background commands have ended too
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as child:
        try:
            return child.communicate(timeout=seconds)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_line_that_recurses_or_hangs_is_ended(tmp_path):
    assert b"nesting level exceeded" in run_bounded(
        "f() { (($1 < 50)) && (f $(($1 + 1))); }; f 0", tmp_path, {}
    )
    with pytest.raises(subprocess.TimeoutExpired):
        run_bounded("(sleep 0.2; : >late) & sleep 20", tmp_path, os.environ, seconds=0.05)
    time.sleep(0.25)
    assert not (tmp_path / "late").exists()


def test_no_generated_line_can_call_itself():
    for line in [*lines(0, 400), *lines(1, 400)]:
        names = re.findall(r"fn_\d+", line)
        assert all(names.count(name) == 2 for name in names), line  # defined, then called


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_every_program_that_bash_runs_is_among_the_actions(seed, tmp_path):
    folder, work = tmp_path / "bin", tmp_path / "work"
    folder.mkdir()
    work.mkdir()
    for name in ("sh", "bash", "env", "timeout", "nice", "nohup", "stdbuf", "xargs", "find"):
        if path := shutil.which(name):
            (folder / name).symlink_to(path)
    for number, name in enumerate(STUBS):
        (folder / name).write_text(f'#!/bin/sh\necho {name} >>"$LOG"\nexit {number % 4 // 3}\n')
        (folder / name).chmod(0o755)
    checked = 0
    for number, line in enumerate(lines(seed, 400)):
        # An unknown covers whatever runs. Damage must not make a path that leaves the folder.
        if unknown(line) or line.count("/") != line.count("../bin/") * 2:
            continue
        log = tmp_path / f"log{number}"  # a process substitution can outlive its line
        log.touch()
        run_bounded(line, work, {"PATH": str(folder), "LOG": str(log)})
        ran = set(log.read_text().split())
        assert ran <= {target_program(target) for target in needed(line)}, line
        checked += bool(ran)
    assert checked > 100


def target_program(target):
    words = next(command for command, _ in parts(target, {}) if command == target).words
    return words[0].value.rpartition("/")[2] if words else None


@pytest.mark.slow
def test_a_target_reads_back_as_its_own_command_and_no_new_one():
    def meanings(line):
        return {
            (c.unknown or (str(c), *(word.value for word in c.words)), incidental)
            for c, incidental in parts(line, {})
        }

    for line in lines(7, 3000):
        whole = meanings(line)
        again = {each for target in needed(line) for each in meanings(target)}
        assert {each for each in whole if not each[1]} <= again, line
        assert {each[0] for each in again} <= {each[0] for each in whole}, line
