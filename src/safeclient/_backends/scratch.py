"""The name of the object on which a server is tried, which must never pass for a user's data.

It shows in a listing while another process probes, and stays after a kill or if the role may not
delete. So listings leave it out, and only those that remove a folder see it.
"""

import re
import secrets

SCRATCH_NAME = ".safeclient-probe"
_is_its_name = re.compile(rf"{re.escape(SCRATCH_NAME)}(-[0-9a-f]{{16}})?").fullmatch


def own_scratch_name() -> str:
    """One that no other process uses."""
    return f"{SCRATCH_NAME}-{secrets.token_hex(8)}"


def is_scratch(url: str) -> bool:
    return SCRATCH_NAME in url and bool(_is_its_name(url.rpartition("/")[2]))
