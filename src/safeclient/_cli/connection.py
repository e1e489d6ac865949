"""The flags that say how to reach a store, shared by the commands that do."""

import argparse

from safeclient._cache.cache import Cache
from safeclient._fetcher.any_store import Fetcher
from safeclient._util.variables import DEFAULT_TIMEOUT, TIMEOUT


def add_connection_arguments(
    parser: argparse.ArgumentParser, timeout: float = DEFAULT_TIMEOUT
) -> None:
    group = parser.add_argument_group("connection (by default, as each store's own tools would)")
    group.add_argument("--endpoint-url", metavar="URL", help="an S3 server other than AWS")
    group.add_argument("--profile", help="an AWS profile")
    group.add_argument("--region")
    group.add_argument("--anonymous", action="store_true", help="send no credentials")
    group.add_argument("--requester-pays", action="store_true", help="accept the charges")
    group.add_argument(
        "--timeout",
        type=float,
        default=timeout,
        metavar="SECONDS",
        help="give up after this long without progress (default: "
        + (f"${TIMEOUT}, or " if timeout is DEFAULT_TIMEOUT else "")
        + "%(default)s)",
    )


def fetcher_from(arguments: argparse.Namespace, cache: Cache | None = None) -> Fetcher:
    return Fetcher(
        endpoint_url=arguments.endpoint_url,
        profile=arguments.profile,
        region=arguments.region,
        anonymous=arguments.anonymous,
        requester_pays=arguments.requester_pays,
        timeout=arguments.timeout,
        ignore_signatures=getattr(arguments, "ignore_signatures", False),
        cache=cache,
    )
