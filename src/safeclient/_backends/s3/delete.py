"""Deleting objects: together where the server can, and one at a time where it cannot."""

import functools
import itertools
import re
from collections.abc import Sequence

from safeclient._backends.base import Context
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.operations import perform
from safeclient._concurrency.loop import in_thread
from safeclient._errors import (
    AccessDeniedError,
    CredentialsError,
    NotFoundError,
    SafeClientError,
    TransferError,
)
from safeclient._look_ahead.window import fetch_all_on_loop

_AT_ONCE = 16
# XML cannot hold these, or a parser may change them into another key.
_UNFIT_FOR_XML = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\ufffe\uffff]|^\s|\s$")


async def delete(endpoint: Endpoint, contexts: Sequence[Context]) -> list[SafeClientError]:
    """An outage or bad keys are raised, since they would fail the rest."""
    alone = [each for each in contexts if _UNFIT_FOR_XML.search(each.url.key)]
    together = sorted(set(contexts) - set(alone), key=lambda each: each.url)
    failures: list[SafeClientError | None] = []
    for _, group in itertools.groupby(together, lambda each: each.url.bucket):
        left, refused = await _delete_together(endpoint, {each.url.key: each for each in group})
        alone += left
        failures += refused
    if len(alone) == 1:
        failures.append(await _delete_one(endpoint, alone[0]))
    elif alone:
        job = functools.partial(_delete_one, endpoint)
        failures += await in_thread(lambda: fetch_all_on_loop(job, alone, _AT_ONCE))
    return [each for each in failures if each]


async def _delete_together(
    endpoint: Endpoint, by_key: dict[str, Context]
) -> tuple[list[Context], list[SafeClientError]]:
    """What is left to try alone, and the refusals."""
    if len(by_key) == 1:
        return list(by_key.values()), []
    first, listed = next(iter(by_key.values())), {"Objects": [{"Key": key} for key in by_key]}
    first.deadline.renew()
    try:
        reply = await perform(endpoint, first, "delete_objects", Delete=listed)
    except (TransferError, AccessDeniedError, NotFoundError) as error:
        if isinstance(error, CredentialsError):
            raise
        return list(by_key.values()), []
    refused = []
    for entry in reply.get("Deleted", ()):
        by_key.pop(entry.get("Key"), None)
    for entry in reply.get("Errors", ()):
        if entry.get("Code") == "AccessDenied" and (context := by_key.pop(entry.get("Key"), None)):
            refused.append(
                context.error(AccessDeniedError, f"AccessDenied ({entry.get('Message')})")
            )
            refused[-1].code = "AccessDenied"
    return list(by_key.values()), refused


async def _delete_one(endpoint: Endpoint, context: Context) -> SafeClientError | None:
    context.deadline.renew()
    try:
        await perform(endpoint, context, "delete_object", Key=context.url.key)
    except (TransferError, AccessDeniedError, NotFoundError) as error:
        if isinstance(error, CredentialsError):
            raise
        error.__context__ = None
        return None if error.code == "NoSuchKey" else error.with_traceback(None)
    return None
