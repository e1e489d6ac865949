"""The request that makes an object appear, and what its failure means after a lost reply.

After a lost reply, the next try can meet the first one's work and be refused. So the object is
looked at before such a failure is raised. Equal bytes do not show who won a create-only write,
which therefore leaves an ID in the object's metadata.
"""

import contextlib
import enum
import secrets
from collections.abc import Awaitable, Callable

from safeclient._backends.base import Context, WriteOptions, already_exists
from safeclient._errors import (
    AccessDeniedError,
    NoProgressError,
    NotFoundError,
    SafeClientError,
    TransferError,
)
from safeclient._interrupts import ignoring, unless_interrupt


class Refusal(enum.Enum):
    """The refusals that an earlier try of the same write can cause."""

    TAKEN = "the object exists"
    DROPPED = "the server no longer has the upload's parts"


async def publish(
    context: Context,
    send: Callable[[], Awaitable[object]],
    overwrite: bool,
    refusal_in: Callable[[SafeClientError], Refusal | None],
    is_ours: Callable[[Context], Awaitable[bool]],
) -> None:
    """Run `send`. `is_ours` looks at the stored object, and raises if it sees none."""
    try:
        await send()
    except unless_interrupt(SafeClientError) as error:
        refusal = refusal_in(error)
        is_taken = refusal is Refusal.TAKEN and not overwrite
        is_dropped = refusal is Refusal.DROPPED
        may_be_ours = is_taken or is_dropped or isinstance(error, NoProgressError)
        # Where two create-only uploads end at once, the server drops the loser's parts.
        if (may_be_ours and context.lost_a_reply) or (is_dropped and not overwrite):
            exists = False
            with ignoring(SafeClientError):
                if await is_ours(context.brief()):
                    return
                exists = True
            if is_taken and not exists:
                why = (
                    "it exists, and a reply was lost, so it is unknown whether this call stored it"
                )
                raise context.error(TransferError, why) from None
            is_taken = exists and not overwrite
        if is_taken:
            raise already_exists(context, error) from None
        raise


async def refuse_if_taken(context: Context, look: Callable[[Context], Awaitable[object]]) -> None:
    """Fail a create-only write before its bytes are sent. `look` raises if it sees no object."""
    with contextlib.suppress(NotFoundError, AccessDeniedError):
        await look(context)
        raise already_exists(context)


def with_write_id(options: WriteOptions, name: str) -> WriteOptions:
    """`name` is the ID's key in the metadata, which the stores spell differently."""
    if options.overwrite:
        return options
    return options._replace(metadata=(options.metadata or {}) | {name: secrets.token_hex(16)})
