"""Users' assembly, made ready for LLVM: one text with its includes in place and the origin of every line known.

LLVM's own line table cannot tell an included file from the main one, and a compiler's `.loc` overrides it. So each
statement that can make code gets a marker before it, an `.ident` directive, which the listing repeats.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from mmap import mmap
from numbers import Integral
from pathlib import Path

from wavesmith import files
from wavesmith.errors import Error, excerpt
from wavesmith.targets import Feature, Target, find_target

TRIPLE = "amdgcn-amd-amdhsa"
MAX_CHARACTERS = 32 << 20
MAX_LINES = 1_000_000  # with includes
MAX_INSTRUCTIONS = 500_000  # as written, and after .rept and macros

# How each binary starts.
ELF, ARCHIVE, BUNDLE, COMPRESSED_BUNDLE = b"\x7fELF", b"!<arch>\n", b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
FILES_HEADING, TARGET_HEADING = "; files: ", "; declared: "  # LLVM prints .amdgcn_target for any code
LINE_MARK, MACRO_MARK = '.ident\t"@', '.ident\t"@@'  # then FILE:LINE"

_CLOSED_STRING = r"""(?:"(?:\\.|[^"\\\n])*+"|'\\?.')"""
_STRING = rf"""(?:{_CLOSED_STRING}|["'])"""
_BLOCK_COMMENT = r"/\*(?s:.*?)(?:\*/|\Z)"
_STATEMENT = re.compile(rf'[ \t]*#.*\n|(?:[^\n"\'/;]++|{_STRING}|{_BLOCK_COMMENT}|(?://|;).*|/)*+\n?')
_LEAD = re.compile(rf"(?:\s++|(?>{_BLOCK_COMMENT})|[\w.$\\@()]++[ \t]*:)*+([\w.$\\]*)")
_COMMENT = re.compile(rf"\A[ \t]*#.*|({_STRING})|{_BLOCK_COMMENT}|(?://|;).*")
_MAY_HOLD_COMMENT = re.compile(r"[#/;]")  # far quicker to rule out
_STRAY = re.compile(r"""["']|[^\t\n -~]""")  # among operands, these make LLVM loop for ever
_INSTRUCTION = re.compile(r"\n[ \t]*+[A-Za-z]++_")
_QUOTED = re.compile(r'\s*"([^"\\\n]+)"')
_NAMED_FILE = re.compile(r'\.(include|incbin)[ \t]*"([^"\\\n]+)"', re.I)
_NUMBER = r"(0x[0-9a-f]{1,16}|[1-9]\d{0,18}|0|[a-z_.][\w.$]*)"
_COUNT = re.compile(rf"\s*{_NUMBER}\s*(?:(\*|<<)\s*{_NUMBER}\s*)?", re.I)
_ASSIGNMENT = re.compile(r"(?:\.(?:set|equ)\s+([\w.$]+)\s*,|([\w.$]+)\s*=)(.*)", re.S | re.I)
_DECLARED = re.compile(r'^[ \t]*\.amdgcn_target[ \t]+"amd[\w.]+-amd-amdhsa-\w*-([\w-]+)((?::\w+[+-])*)"', re.M)
# What LLVM writes after release 22, which 22 cannot read. Neither changes the code.
# A pattern that opens with a letter is searched for far sooner than one that opens with \b.
_NEWER_TRIPLE = re.compile(r"amdgpu(?<!\wamdgpu)[\da-f.]*-amd-amdhsa-(?:unknown)?-")
_PREFETCH_SIZE = re.compile(r"\.amdhsa_inst_pref_size [ (]*instprefsize.*")
_WAVE32 = re.compile(r"^[ \t]*\.amdhsa_wavefront_size32[ \t]+([01])\b", re.M)
_DEMANGLED = re.compile(r"^[A-Za-z_][\w:<>,*&~ ]{0,2000}+\([\w:<>,*&()\[\] ]{0,2000}\)(?=:[ \t]*(?:$|;|#|//))", re.M)
_MOST_DEMANGLED = 1000
_DISASSEMBLED = re.compile(r"^[ \t]*[a-z][^/\n]*// [0-9A-F]{12}: [0-9A-F]{8}\b", re.M)
_IN_DISASSEMBLY = re.compile(
    r"\s*$|.*file format elf|Disassembly of section|\s*(?:[0-9a-f]{16} )?<.*>:|\s*\.\.\.|\s*;|.*// \w+:"
)
_HALF = re.compile(r"v(?<!\wv)(?:\d+|\[[^\]\n]{1,200}\])\.[lh]\b")
_DIAGNOSTIC = re.compile(r"^(?:(.*?):(\d+):\d+: |<unknown>:0: )?(error|note): (.*)(?:\n(.*)\n[ \t~]*\^)?", re.M)

_RAW_BLOCKS = {
    ".amdgpu_metadata": ".end_amdgpu_metadata",
    ".amdgpu_pal_metadata": ".end_amdgpu_pal_metadata",
    ".amd_amdgpu_hsa_metadata": ".end_amd_amdgpu_hsa_metadata",  # older code objects', kept in a branch not taken
    ".amdhsa_kernel": ".end_amdhsa_kernel",
    ".amd_kernel_code_t": ".end_amd_kernel_code_t",
}
_CLOSERS = {".endm": ".macro", ".endmacro": ".macro", ".endr": ".rept", ".endif": ".if"}
_QUIET = (".set", ".equ", ".else", ".loc", ".file", ".cfi", ".globl", ".type", ".size", ".section", ".text")


class NoCodeError(Error):
    """The input is sound, but has no instruction for the chip."""


@dataclass
class _Scope:
    """An open .macro, .rept or .if, with the fewest statements that it is sure to expand to."""

    kind: str
    name: str = ""
    repeats: int = 1
    statements: int = 0


@dataclass
class Source:
    folders: list[Path]
    mark_lines: bool
    asked: list[str]  # the settings after the name of the target
    flags: list[str] = field(default_factory=list)
    text: str = ""
    files: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    _origins: list[tuple[int, int]] = field(default_factory=list)  # the file and line of each line of `text`
    _scopes: list[_Scope] = field(default_factory=lambda: [_Scope("")])
    _macros: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    _open_macros: int = 0
    _characters: int = 0
    _lines: int = 0

    def heading(self, target: Target) -> str:
        declared = _DECLARED.search(self.text)
        chip = declared[1] if declared else target.name
        named = f"{target_heading(chip, self.settings, self.asked)}\n" if declared or self.asked else ""
        return f"{FILES_HEADING}{json.dumps(self.files)}\n{named}"

    @property
    def settings(self) -> list[str]:
        """`xnack+`, `sramecc-` and so on, from `.amdgcn_target`, which the assembler holds to its flags."""
        declared = [settings_of(found[2]) for found in _DECLARED.finditer(self.text)]
        return declared[0] if declared and not (self.asked and self.asked in declared) else self.asked

    @property
    def names_halves(self) -> bool:
        return _HALF.search(self.text) is not None

    def add(self, text: str, name: str, within: tuple[Path, ...] = ()) -> None:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise _too_long(name)
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self._lines += text.count("\n")
        if self._lines > MAX_LINES:
            raise _too_long(name)
        if self._lines > MAX_INSTRUCTIONS and len(_INSTRUCTION.findall(text)) > MAX_INSTRUCTIONS:
            raise too_many_instructions(name or "the assembly")
        if "\0" in text:
            raise Error(f"{name or 'the assembly'} is not UTF-8 text: it has zero bytes; save it as UTF-8")
        text = _with_plain_labels(text)
        if name not in self.files:
            self.files.append(name)
        file, raw_until = self.files.index(name), ""
        for line, row, word, rest in _statements(text, name):
            directive = word.lower()
            if raw_until:
                raw_until = "" if raw_until in row else raw_until
            elif _STRAY.search(row) and (stray := self._stray(word, row)):
                cause = "opens a string that is not closed" if stray[0] in "\"'" else "is not ASCII; retype it"
                raise Error(f"{where(name, line)}: the character {stray[0]!a} {cause}")
            elif directive == ".include" and (path := self._find(rest, name, within)):
                self._emit(row[: len(row) - len(rest) - len(word)] + "\n", file, line)  # its labels
                self.add(read_text(path), str(path), (*within, path))
                continue
            elif word:
                raw_until = _RAW_BLOCKS.get(directive, "")
                if self._follow(word, directive, rest, file, line) and self.mark_lines:
                    self._emit(f'{MACRO_MARK if self._open_macros else LINE_MARK}{file}:{line}"\n', file, line)
            self._emit(row, file, line)

    def explain(self, diagnostics: str, target: Target) -> str:
        """LLVM's first errors, at the user's own lines."""
        errors: list[list[str]] = []
        for file, line, severity, message, shown in _DIAGNOSTIC.findall(diagnostics):
            place = f"{file}:{line}" if line and not file.startswith("<") else ""
            if file == "<stdin>" and self._origins:
                number, origin = self._origins[min(max(int(line), 1), len(self._origins)) - 1]
                place = where(self.files[number], origin)
            if severity == "error":
                errors.append([place, message[:300], shown.strip()[:200]])
            elif errors and place and "macro instantiation" in message:
                errors[-1][0] = place
        told = dict.fromkeys(
            f"{place}{place and ': '}{message}{shown and ': '}{shown}" for place, message, shown in errors
        )
        return "\n  ".join([f"cannot assemble for {target}:", *list(told)[:5]]) if told else ""

    def _stray(self, word: str, row: str) -> re.Match[str] | None:
        """A branch not taken may hold any text, so there only what looks like an instruction is held to this."""
        if any(scope.kind == ".if" for scope in self._scopes) and not _INSTRUCTION.match(f"\n{word}"):
            return None
        return _STRAY.search(re.sub(_CLOSED_STRING, "", row))

    def _emit(self, row: str, file: int, line: int) -> None:
        self.rows.append(row)
        self._origins.append((file, line))

    def _find(self, rest: str, including: str, within: tuple[Path, ...]) -> Path | None:
        """The file to put in place. What is not found here is left to LLVM: it may lie in a branch not taken."""
        quoted = _QUOTED.match(rest)
        if quoted is None or self._open_macros or len(within) > 50:
            return None
        for folder in (Path(), *self.folders, Path(including).parent):
            path = folder / quoted[1]
            if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
                if not path.is_file():
                    raise Error(f"cannot include {path}: it is not a regular file")
                return None if path in within else path
        return None

    def _count(self, expression: str) -> int:
        """The value of the simplest expressions, so that a huge .rept is refused at once; otherwise 0."""
        found = _COUNT.fullmatch(expression)
        if found is None or self._open_macros:
            return 0
        left, right = (
            int(term, 0) if term[0].isdigit() else self.counts.get(term, 0) for term in (found[1], found[3] or "1")
        )
        return min(left << min(right, 62) if found[2] == "<<" else left * right, 1 << 62)

    def _follow(self, word: str, directive: str, rest: str, file: int, line: int) -> bool:
        """Keep count of scopes and of the expansion. True for a statement that may make code."""
        scopes, statements, makes_code = self._scopes, 0, False
        if directive == ".macro":
            scopes.append(_Scope(".macro", "".join(rest.replace(",", " ").split()[:1])))
            self._open_macros += 1
        elif directive in (".rept", ".rep", ".irp", ".irpc"):
            scopes.append(_Scope(".rept", repeats=self._count(rest) if directive.startswith(".rep") else 0))
        elif directive.startswith(".if"):
            scopes.append(_Scope(".if", repeats=0))
        elif _CLOSERS.get(directive) == scopes[-1].kind:
            closed = scopes.pop()
            if closed.kind == ".macro":
                self._macros[closed.name] = closed.statements
                self._open_macros -= 1
            else:
                statements = max(closed.statements, 1) * closed.repeats
        elif directive == ".exitm":
            scopes[-1].repeats = 0
        else:
            statements = self._macros.get(word, 1)
            if word in self._macros:
                self.counts.clear()  # it may set them
            elif assignment := _ASSIGNMENT.match(word + rest):
                self.counts[assignment[1] or assignment[2]] = self._count(assignment[3]) if len(scopes) == 1 else 0
            makes_code = word in self._macros or not (directive.startswith(_QUIET) or directive in _CLOSERS)
            statements *= makes_code
        scopes[-1].statements = min(scopes[-1].statements + statements, MAX_INSTRUCTIONS + 1)
        if scopes[0].statements > MAX_INSTRUCTIONS:
            raise too_many_instructions(f"{where(self.files[file], line)}: the assembly")
        return makes_code


def prepare(
    text: str,
    name: str = "",
    include: Iterable[str | Path] = (),
    defsym: Mapping[str, int] | None = None,
    *,
    mark_lines: bool,
    settings: Iterable[str] = (),
) -> Source:
    """`name` is the path of the source, `include` the folders that `.include` searches, and `defsym` sets symbols."""
    if not isinstance(text, str):
        raise Error(f"assembly is text, not {excerpt(text)}")
    source = Source([files.checked_path("include", folder) for folder in include], mark_lines, list(settings))
    for folder in source.folders:
        if not os.path.isdir(folder):  # noqa: PTH112 (as above)
            raise Error(f"the include folder {excerpt(str(folder))} does not exist")
    source.flags += [f"-I{folder}" for folder in (*source.folders, Path(name).parent)]
    for symbol, value in (defsym or {}).items():
        named = isinstance(symbol, str) and re.fullmatch(r"[A-Za-z_.][\w.$]*", symbol, re.ASCII)
        if not (named and isinstance(value, Integral) and -(2**63) <= int(value) < 2**63):
            raise Error(f"defsym gives a symbol's name an integer, not {excerpt(symbol)} = {excerpt(value)}")
        source.flags += ["--defsym", f"{symbol}={int(value)}"]
        source.counts[symbol] = max(int(value), 0)
    source.add(text, name)
    included(text, name, source.folders)  # LLVM reads some of them itself
    source.text = _PREFETCH_SIZE.sub("", _NEWER_TRIPLE.sub(f"{TRIPLE}--", "".join(source.rows)))
    return source


def included(text: str, name: str, folders: Iterable[Path]) -> dict[str, str]:
    """Claim every file that the code may include, in any branch or macro. Gives their texts, by the name written."""
    found: dict[str, str] = {}
    pending, seen = [(text, Path(name))], set()
    while pending:
        text, including = pending.pop()
        for directive, written in dict.fromkeys(_NAMED_FILE.findall(text)):
            places = (folder / written for folder in (Path(), *folders, including.parent, Path(name).parent))
            path = next(filter(os.path.isfile, places), None)
            if path is None or path.resolve() in seen:
                continue
            seen.add(path.resolve())
            files.claim(path, files.INPUT)
            if directive.lower() == "include" and os.access(path, os.R_OK):
                pending.append((files.read(path, MAX_CHARACTERS).decode(errors="replace"), path))
                found[written] = found.get(written, "") + pending[-1][0]
    return found


def read_text(path: Path) -> str:
    """An assembly file. Bytes that are not UTF-8 can only be in comments and strings, so they do no harm."""
    return read_file(path).decode(errors="replace")


def read_file(path: Path) -> bytes:
    content = files.read(path, MAX_CHARACTERS)
    if len(content) > MAX_CHARACTERS:
        raise _too_long(str(path))
    return content


def is_binary(content: bytes | mmap) -> bool:
    return content[: len(BUNDLE)].startswith((ELF, ARCHIVE, BUNDLE, COMPRESSED_BUNDLE))


def is_binary_file(path: Path) -> bool:
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return is_binary(file.read(len(BUNDLE)))
    return False


def is_disassembly(text: str) -> bool:
    """Output that someone has edited is assembly again, and its comments may be stale."""
    return _DISASSEMBLED.search(text) is not None and all(map(_IN_DISASSEMBLY.match, text.split("\n")))


def choose_target(text: str, target: str | Target | None, wave: int | None = None) -> Target:
    """The target asked for, completed from the code's own `.amdgcn_target` and `.amdhsa_wavefront_size32`."""
    text = text[:MAX_CHARACTERS].removeprefix("\ufeff")
    if target is None:
        declared = _DECLARED.search(text)
        if declared is None:
            raise Error("the code has no .amdgcn_target directive; name its chip, such as --target gfx942")
        target = declared[1]
    chip = find_target(target, wave)
    if wave is None and chip.has(Feature.WAVE32) and set(_WAVE32.findall(text)) == {"0"}:
        return find_target(chip, 64)
    return chip


def declared_chips(text: str) -> list[str]:
    """Those of `.amdgcn_target`, in whichever branch of an .if."""
    return list(dict.fromkeys(found[1] for found in _DECLARED.finditer(text[:MAX_CHARACTERS].removeprefix("\ufeff"))))


def settings_of(target: object) -> list[str]:
    """`sramecc+` and `xnack-`, of gfx942:sramecc+:xnack-."""
    return sorted(re.findall(r"(?:xnack|sramecc)[+-]", target.lower())) if isinstance(target, str) else []


def target_heading(chip: str, declared: Iterable[str], asked: Iterable[str]) -> str:
    """The user settles what the code leaves open."""
    settings = {setting[:-1]: setting for setting in (*asked, *declared)}
    return TARGET_HEADING + ":".join([chip, *sorted(settings.values())])


def where(file: str, line: int) -> str:
    return f"{file}:{line}" if file else f"line {line}"


def _with_plain_labels(text: str) -> str:
    """A demangled name such as kern(float*), which Compiler Explorer shows, is no symbol to the assembler."""
    for label in sorted(set(_DEMANGLED.findall(text) if "):" in text else ()), key=len, reverse=True)[:_MOST_DEMANGLED]:
        text = text.replace(label, re.sub(r"\W", lambda mark: "_" if mark[0] in " (" else f"${ord(mark[0]):x}", label))
    return text


def _statements(text: str, name: str) -> Iterator[tuple[int, str, str, str]]:
    """Each statement's line, its text on one line, its first word after any labels, and what follows that word.

    Comments go: the listing would repeat them, and `# 7 "file"` would renumber the errors.
    """
    line = 1
    for found in _STATEMENT.finditer(text if text.endswith("\n") else text + "\n"):
        written = found[0]
        if found.end() >= len(text) and "/*" in written and not _COMMENT.sub("", written).endswith("\n"):
            raise Error(f"{where(name, line)}: a comment opens with /* and is never closed")
        row = written.rstrip()
        if _MAY_HOLD_COMMENT.search(written):
            row = _COMMENT.sub(lambda comment: comment[1] or " ", written).rstrip()
        if row and (lead := _LEAD.match(row)):
            skipped = _LEAD.match(written) if written.count("\n") > 1 else None
            yield line + (skipped[0].count("\n") if skipped else 0), row + "\n", lead[1], row[lead.end() :] + "\n"
        line += written.count("\n")


def is_empty_fragment(text: str) -> bool:
    """Whether its contract says that there is nothing to do, as for `x` in place."""
    return bool(re.search(r"^// cost +0 slots", text, re.MULTILINE))


def no_instructions(name: str) -> Error:
    return NoCodeError(
        f"{name or 'the assembly'} holds no instructions; if it only defines a macro, add a line that uses it"
    )


def too_many_instructions(subject: str) -> Error:
    return Error(
        f"{subject} expands to more than {MAX_INSTRUCTIONS:,} instructions, the limit; give one kernel at a time"
    )


def _too_long(name: str) -> Error:
    limit = f"{MAX_LINES:,} lines and {MAX_CHARACTERS >> 20} MiB with includes"
    return Error(f"{name or 'the assembly'} is too long: the limit is {limit}; give one kernel at a time")
