"""Command lines and source lines without their credentials, before anything is stored."""

import itertools
import re
import shlex
from collections.abc import Sequence

_MAX_LENGTH = 2000
_MASK = "***"
_SECRET_WORD = (
    r"(?:secret|passw(?:or)?d|passphrase|credential|signature|authorization|cookie"
    r"|token(?!s|iz)|(?:api|access|account|private|secret)key"
    r"|(?<![a-z])(?:key|pass|pwd?|creds?|auth|sig)(?![a-z]))"
)
_SECRET_NAME = rf"{_SECRET_WORD}[\w.-]{{0,40}}"
# A name whose value is the next word: a flag, or a setting as in `--opts S3.SECRET_KEY value`.
_SECRET_OPTION = rf"(?:-[\w.-]{{0,80}}?{_SECRET_NAME}|[\w.]{{1,80}}[._]{_SECRET_WORD})"
_QUOTED = r"""(?:"[^"]*"|'[^']*'|"""
_SECRET_FLAG = re.compile(_SECRET_OPTION, re.IGNORECASE)
_SECRET_SETTING = re.compile(rf"([\w.+-]*?{_SECRET_NAME}=).*", re.IGNORECASE | re.DOTALL)
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^/\s@:]*(?::\S*)?(?=@)",
        rf"""({_SECRET_NAME}["']?\s*[=:]\s*){_QUOTED}(?:(?:bearer|basic)\s+)?[^\s&,"']+)""",
        rf"((?<!\S){_SECRET_OPTION}\s+){_QUOTED}\S+)",
        rf"((?<!\S)(?:-u|--user)\s+[^\s:]+:){_QUOTED}\S+)",
        r"()\b(?-i:(?:AKIA|ASIA)[A-Z0-9]{16}|(?:hf_|gh[pousr]_|sk-)[\w-]{20,})",
    )
]
_MAX_SOURCE_LENGTH = 200
_MAX_PLAIN_STRING, _MAX_PLAIN_SUBSCRIPT = 3, 16
_STRING_OR_COMMENT = re.compile(r"""(\[?)("{3}|'{3}|["'])((?:\\.|(?!\2).)*)(\2\]?|$)|#.*""")
_TAKES_CREDENTIALS = re.compile(rf"{_SECRET_WORD}|session|connect|login", re.IGNORECASE)
_LOOKS_UP_VARIABLE = re.compile(
    r"(?:\benviron\s*(?:\[|\.(?:get|pop|setdefault)\()|\bgetenv\()\s*(?:key\s*=\s*)?$"
)
_TESTS_FOR_VARIABLE = re.compile(r"\s+(?:not\s+)?in\s+(?:os\.)?environ\b")


def redact_source(line: str) -> str:
    """A credential in code need not have a name, so only short strings in plain lines are kept."""
    risky = _TAKES_CREDENTIALS.search(line[:_MAX_LENGTH])

    def masked(match: re.Match[str]) -> str:
        bracket, quote, text, end = match.groups("")
        longest = _MAX_PLAIN_SUBSCRIPT if bracket and end.endswith("]") else _MAX_PLAIN_STRING
        if quote and len(text) <= (0 if risky else longest):
            return match[0]
        if quote and text.isidentifier() and _names_a_variable(match):
            return match[0]
        return quote and bracket + quote + _MASK + end

    code = _STRING_OR_COMMENT.sub(masked, line[:_MAX_LENGTH]).rstrip()
    return code[:_MAX_SOURCE_LENGTH] + "..." * (len(code) > _MAX_SOURCE_LENGTH)


def _names_a_variable(string: re.Match[str]) -> bool:
    """Whether the string stands where the name of an environment variable does."""
    before, after = string.string[: string.start(2)], string.string[string.end() :]
    return bool(_LOOKS_UP_VARIABLE.search(before) or _TESTS_FOR_VARIABLE.match(after))


def redact_command(arguments: Sequence[str]) -> str:
    command = ""
    for previous, word in itertools.pairwise(["", *arguments]):
        if _SECRET_FLAG.fullmatch(previous[:200]) and not word.startswith("--"):
            word = _MASK
        elif previous in ("-u", "--user") and ":" in word:
            word = word.partition(":")[0] + ":" + _MASK
        elif setting := _SECRET_SETTING.fullmatch(word[:200]):
            word = setting[1] + _MASK
        else:
            word = word[: 2 * _MAX_LENGTH]
            for pattern in _PATTERNS:
                word = pattern.sub(rf"\1{_MASK}", word)
        plain = word.replace(_MASK, "x")
        command += " " * bool(command) + (
            word if shlex.quote(plain) == plain else shlex.quote(word)
        )
        if len(command) > _MAX_LENGTH:
            return command[:_MAX_LENGTH] + "..."
    return command
