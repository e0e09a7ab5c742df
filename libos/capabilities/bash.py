"""Finds the simple commands in a bash script, wherever they are nested.

tree-sitter-bash won't do for hostile text: version 0.25 crashes the interpreter on some inputs,
takes quadratic time on others, and drops commands without reporting an error.
"""

import re

from libos.capabilities.words import HOLE, NAME, Findings, Simple, Unknowable, Word, WordReader

_END = r"(?=[ \t\n|&;()<>]|\\\n[ \t]|\Z)"
_BLANK = r"(?:[ \t]|\\\n)*+(?:#[^\n]*)?"
_CLOSER = rf"\Z|\)|;;&|;;|;&|(?:then|elif|else|fi|do|done|esac|\}}){_END}"
_FUNCTION = r"([\w.:-]++)[ \t]*+\([ \t]*\)"
_DELIMITER = rf"""(?:[\w.!@%+-]|'[^'\\\n]*'|"[^"$`\\\n]*"|\\\w)++{_END}"""
_NUMBER = re.compile(r"-?[0-9]+|\{[0-9]+\.\.[0-9]+\}|\$\?|\$\(\([^()]*\)\)")
_COMPARISONS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")


class BashReader(WordReader):
    def __init__(self, text: str, found: Findings, posix: bool) -> None:
        super().__init__(text, found, posix)
        self._functions: set[str] = set()
        self._documents: list[tuple[str, bool]] = []  # whose bodies start on the next line

    def script(self) -> None:
        self._block("")

    def substitution(self) -> None:
        waiting, self._documents, start = self._documents, [], self.at
        self._block(")")
        # Shells disagree on where a here-document starts if it straddles the parenthesis.
        if self._documents or (waiting and "\n" in self.text[start : self.at]):
            raise Unknowable
        self._documents = waiting

    def _block(self, *closers: str) -> str:
        joined = False
        with self.found.nested():
            while True:
                self._lines()
                if closer := self.take(_CLOSER):
                    if joined or closer[0] not in closers:
                        raise Unknowable
                    return closer[0]
                function = self._command()
                after = self.need(rf"&&|\|[|&]?|&|;(?![;&])|(?=\n|{_CLOSER})")[0]
                if function and closers == ("",) and not joined and after in ("", ";"):
                    self._functions.add(function)
                joined = after not in ("", ";", "&")

    def _command(self) -> str | None:
        """Reads one command. If it defines a function, returns the name."""
        while self.take(rf"(?:!|time(?:[ \t]+-p)?+(?!(?:[ \t]|\\\n)+-)){_END}"):
            self.take(_BLANK)
        function = self.take(_FUNCTION) or self.take(
            r"function[ \t]+([\w.:-]+)(?:[ \t]*\([ \t]*\))?", bash_only=True
        )
        if function:
            self._lines()
        if self._compound():
            while self._redirection():
                pass
        elif function:
            raise Unknowable
        else:
            self._simple()
        return function[1] if function else None

    def _compound(self) -> bool:
        opener = self.take(rf"\(\(?|(?:\{{|\[\[|if|while|until|for|case|select|coproc){_END}")
        match opener and opener[0]:
            case None:
                return False
            case "(":
                self._block(")")
            case "{":
                self._block("}")
            case "if":
                closer = "elif"
                while closer == "elif":
                    self._block("then")
                    closer = self._block("elif", "else", "fi")
                if closer == "else":
                    self._block("fi")
            case "while" | "until":
                self._block("do")
                self._block("done")
            case "for":
                self._for()
            case "case":
                self._case()
            case "((" if not self.posix:
                self.arithmetic("))")
            case "[[" if not self.posix:
                self._condition()
            case _:
                raise Unknowable
        return True

    def _simple(self) -> None:
        start = self.at
        assignments: list[Word] = []
        words: list[Word] = []
        declares = self.take(r"(?=(?:export|declare|local|readonly|typeset)[ \t])")
        while True:
            if self._redirection():
                continue
            if not words and self.take(rf"{NAME}\["):  # bash reads on to the bracket's end
                raise Unknowable
            if (declares or not words) and (name := self.take(rf"({NAME})(\+?)=")):
                (words if words else assignments).append(self._assignment(name[1], name[2]))
            elif word := self.word():
                words.append(word)
            else:
                break
        if self.at == start:
            raise Unknowable
        function = bool(words) and words[0].value in self._functions
        self.found.commands.append(Simple(tuple(assignments), tuple(words), function))

    def _assignment(self, name: str, adds: str) -> Word:
        if self.take(r"\("):
            self._lines()
            while not self.take(r"\)" + _END):
                if self.take(r"\[") or not self.word():
                    raise Unknowable
                self._lines()
            return Word.of(f"{name}={HOLE}")
        start = self.at
        word = self.word(split=False) or Word.of("")
        numeric = bool(_NUMBER.fullmatch(self.text, start, self.at))
        return Word.of(f"{name}={HOLE if adds else ''}{word.value}")._replace(numeric=numeric)

    def _redirection(self) -> bool:
        self.take(_BLANK)
        operator = self.take(r"\{\w+\}[<>]|\d{0,9}(<<<|<<-?|[<>]&|>[>|]|<>|[<>](?!\())")
        if not operator and not self.take("&>>?", bash_only=True):
            return False
        kind = operator[1] if operator else ">"
        self.take(_BLANK)
        if kind in ("<<", "<<-"):
            self._documents.append((self.need(_DELIMITER)[0], kind == "<<-"))
        elif kind in ("<&", ">&"):
            name = self.need(rf"-|[\w./-]+{_END}")[0]  # bash would expand anything else twice
            if name.strip("0123456789-"):
                self.found.redirections.append((Word.of(name), True))
        elif not kind or not (word := self.word()):
            raise Unknowable
        elif kind != "<<<":
            self.found.redirections.append((word, kind != "<"))
        return True

    def _lines(self) -> None:
        """Skips blanks, comments and line ends, and reads the here-documents that follow those."""
        while self.take(_BLANK) and self.take(r"\n"):
            for delimiter, strips in self._documents:
                self._document(delimiter, strips)
            self._documents = []

    def _document(self, delimiter: str, strips: bool) -> None:
        end = re.sub(r"""'([^']*)'|"([^"]*)"|\\""", r"\1\2", delimiter)
        expands, lines = end == delimiter, []
        while self.at < len(self.text):
            raw = self.need(r"((?:[^\\\n]++|\\.?)*+)\n?" if expands else r"([^\n]*)\n?")[1]
            line = raw.lstrip("\t") if strips else raw
            if line == end:
                break
            # Bash may also end the document at `EOF)`, or at a delimiter split over two lines.
            joined = line.replace("\\\n", "")
            if (joined.startswith(end) and ")" in line) or (
                joined != line and joined.strip() == end
            ):
                raise Unknowable
            lines.append(line)
        if expands:
            BashReader("\n".join(lines), self.found, self.posix).expansions(r"\Z")

    def _for(self) -> None:
        self.take(_BLANK)
        if self.take(r"\(\("):
            self.arithmetic("))")
        else:
            variable = Word.of(f"{self.need(NAME + _END)[0]}={HOLE}")
            self._lines()
            if self.take("in" + _END) and all(_NUMBER.fullmatch(w.shown) for w in self._words()):
                variable = variable._replace(numeric=True)
            self.found.commands.append(Simple((variable,)))
        self.take(r"[ \t]*;")
        self._lines()
        self.need("do" + _END)
        self._block("done")

    def _case(self) -> None:
        self.take(_BLANK)
        self.word()
        self._lines()
        self.need("in" + _END)
        while True:
            self._lines()
            if self.take("esac" + _END):
                return
            self.take(r"\(")
            while self._words() and self.take(r"\|"):
                pass
            self.need(r"\)")
            if self._block(";;", ";&", ";;&", "esac") == "esac":
                return

    def _condition(self) -> None:
        """The inside of `[[ ]]`, where the operands of `-eq` and its like are arithmetic."""
        words: list[Word] = []
        depth = 0  # between parentheses of a regular expression, `]]` closes nothing
        while depth or not self.take(rf"[ \t]+\]\]{_END}"):
            if operator := self.take(r"[ \t]+|\\\n|[&|()]|[<>](?!\()"):
                depth += (operator[0] == "(") - (operator[0] == ")")
            elif not self.take(rf"#|\]\]{_END}") and (word := self.word(split=False)):
                words.append(word)
            else:
                raise Unknowable
        for at, word in enumerate(words):
            if word.value in _COMPARISONS or word.value == "-v":
                for operand in words[at - (word.value != "-v") : at] + words[at + 1 : at + 2]:
                    text = operand.shown.replace('"', "") + "\n"
                    BashReader(text, self.found, self.posix).arithmetic("\n")

    def _words(self) -> list[Word]:
        words = []
        while self.take(_BLANK) and (word := self.word()):
            words.append(word)
        return words
