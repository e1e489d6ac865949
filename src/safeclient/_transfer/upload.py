"""A large upload of known size, in parts that are read as they are sent."""

import functools
from collections.abc import Callable

from safeclient._backends.base import MOST_PARTS, PART_SIZES, Context, Upload, WriteOptions
from safeclient._backends.parts import Job, PartsInFlight
from safeclient._errors import InvalidArgumentError
from safeclient._http.source import UploadSource
from safeclient._job import job_counters
from safeclient._job.counter_table import WRITTEN_BYTES

ONE_REQUEST_SIZE = 16 * 2**20
PARTS_AT_ONCE = Upload.parts_at_once
_USUAL_PART_SIZES = PART_SIZES[0], 64 * 2**20


def upload_in_parts(
    new_context: Callable[[], Context],
    source: UploadSource,
    options: WriteOptions,
    on_progress: Callable[[int], object] | None,
) -> None:
    context = new_context()
    target = context.backend.new_upload(new_context, options)
    target.expect_whole(source)
    jobs = part_jobs(context, target, source, on_progress)
    with PartsInFlight(target, target.parts_at_once) as parts:
        for job in jobs:
            parts.add(job)


def part_size(size: int, at_once: int = PARTS_AT_ONCE) -> int:
    smallest, largest = _USUAL_PART_SIZES
    return max(min(max(-(-size // at_once), smallest), largest), -(-size // MOST_PARTS))


def part_jobs(
    context: Context,
    target: Upload,
    source: UploadSource,
    on_progress: Callable[[int], object] | None,
) -> list[Job]:
    if (step := part_size(source.size, target.parts_at_once)) > PART_SIZES[1]:
        raise too_large(context, PART_SIZES[1] * MOST_PARTS)

    def send(number: int, start: int) -> None:
        target.send_part(number, start, part := source.part(start, step))
        job_counters.add(WRITTEN_BYTES, part.size)
        if on_progress:
            on_progress(part.size)

    starts = range(0, source.size, step)
    return [functools.partial(send, number, start) for number, start in enumerate(starts, 1)]


def refuse_a_folder(context: Context) -> None:
    if str(context.url).endswith("/"):
        raise context.error(InvalidArgumentError, "this names a folder: add the object's name")


def too_large(context: Context, most: int, advice: str = "") -> Exception:
    return context.error(InvalidArgumentError, f"it would pass the limit of {most:,} bytes{advice}")
