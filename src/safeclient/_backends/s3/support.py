"""What the server of one bucket does: from the table of providers, and then from its replies.

Invariants:
- The findings are plain values with no lock. A forked child keeps them, and threads that learn the
  same thing at once only repeat a request.
- Nothing is assumed of a feature that is not known. A caller tries it and can fall back, checks
  the reply, or has `probes.py` find out first.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from safeclient._backends.s3 import providers
from safeclient._backends.s3.providers import Feature, Provider
from safeclient._errors import IntegrityError, SafeClientError, TransferError
from safeclient._interrupts import unless_interrupt

T = TypeVar("T")

Way = tuple[Feature, ...]
"""One way to make a request, as the features that it needs."""


class Support:
    def __init__(self, provider: Provider) -> None:
        self.found: dict[Feature, bool] = {}
        self._adopt(provider)

    def _adopt(self, provider: Provider) -> None:
        self.found.update(dict.fromkeys(provider.has, True) | dict.fromkeys(provider.lacks, False))
        self.provider = provider

    def has(self, feature: Feature) -> bool:
        return self.found.get(feature) is True

    def lacks(self, feature: Feature) -> bool:
        return self.found.get(feature) is False

    def learn(self, feature: Feature, is_there: bool) -> None:
        self.found[feature] = is_there

    def note_reply(self, headers: Mapping[str, str]) -> None:
        if self.provider is providers.UNKNOWN:
            self._adopt(providers.by_reply(headers))

    async def first_accepted(
        self, ways: Sequence[Way], attempt: Callable[[Way], Awaitable[T]]
    ) -> T:
        """Try the ways in order, until the server takes one. The last must need no feature.

        A refusal may have another cause, so it teaches something only once a later way has worked.
        """
        refused: list[Way] = []
        for way in ways:
            if any(map(self.lacks, way)):
                continue
            is_in_doubt = not all(map(self.has, way))
            try:
                result = await attempt(way)
            except unless_interrupt(TransferError) as error:
                if not (is_in_doubt and is_refusal(error)):
                    raise
                refused.append(way)
                continue
            for feature in way:
                self.found.setdefault(feature, True)
            for each in refused:
                suspects = [feature for feature in each if not self.has(feature)]
                if len(suspects) == 1:
                    self.learn(suspects[0], False)
            return result
        raise AssertionError("the last way needs no feature")


def is_refusal(error: SafeClientError) -> bool:
    """Whether the server may have refused a header or a call, and not the bytes or the caller."""
    is_plain = isinstance(error, TransferError) and not isinstance(error, IntegrityError)
    return is_plain and error.status in {400, 405, 501}


def is_not_implemented(error: SafeClientError) -> bool:
    return error.status == 501 or error.code == "NotImplemented"
