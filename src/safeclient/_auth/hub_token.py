"""The Hugging Face Hub's token, found as huggingface_hub finds it.

A browser login expires. huggingface_hub then renews it and rewrites the file, so the file is read
again after a refusal.

Invariant: threads share the token without a lock, since each stores what the file has said.
"""

import os
import re
from collections.abc import Mapping

from safeclient._concurrency.wait import polls
from safeclient._errors import CredentialsError, from_os_error

_SWITCH = "HF_HUB_DISABLE_IMPLICIT_TOKEN"
_SECONDS_FOR_A_REWRITE = 2.0


class HubToken:
    authorization = ""
    """The header's value, or "" for none."""
    advice = "set HF_TOKEN, or run `hf auth login`"

    def __init__(self, variables: Mapping[str, str], is_anonymous: bool) -> None:
        self._path = ""
        token = variables.get("HF_TOKEN") or variables.get("HUGGING_FACE_HUB_TOKEN") or ""
        if is_anonymous:
            self.advice = "leave out anonymous=True"
        elif variables.get(_SWITCH, "").upper() in {"1", "ON", "YES", "TRUE"}:
            self.advice = f"unset {_SWITCH}, which keeps the token back"
        elif token.strip():
            self.authorization = _as_header(token)
        else:
            self._path = _path_in(variables)
            self.authorization = self._read()

    def replace(self, refused: str) -> bool:
        """Look again, since the Hub has refused that one. Says whether there is another."""
        if self._path and self.authorization == refused:
            # The file is emptied and then written, so for a moment it holds no token.
            for _ in polls(_SECONDS_FOR_A_REWRITE):
                if (found := self._read()) or not (refused and os.path.isfile(self._path)):
                    break
            self.authorization = found
        return self.authorization != refused

    def _read(self) -> str:
        try:
            with open(self._path, encoding="utf-8-sig", errors="replace") as file:
                token = file.read()
        except (FileNotFoundError, NotADirectoryError):
            return ""
        except OSError as error:
            raise from_os_error(error, f"cannot read the Hub's token in {self._path!r}") from None
        return _as_header(token)


def _path_in(variables: Mapping[str, str]) -> str:
    caches = variables.get("XDG_CACHE_HOME", "~/.cache")
    home = variables.get("HF_HOME") or f"{caches}/huggingface"
    path = variables.get("HF_TOKEN_PATH") or f"{home}/token"
    return os.path.abspath(os.path.expandvars(os.path.expanduser(path)))


def _as_header(token: str) -> str:
    if not re.fullmatch(r"[!-~]*", word := token.strip()):
        raise CredentialsError("the Hub's token must be one word of ASCII: copy it again")
    return word and f"Bearer {word}"
