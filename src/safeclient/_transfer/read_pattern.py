"""How much an open file's caller is likely to read before its next jump. It does no I/O."""

import re

# Of the `BufferedReader` around an open file. A smaller read reaches the file as one of this size.
BUFFER_SIZE = 16 * 2**10
_MOST_EXPECTED = 256 * 2**10
_LONGEST_GAP = 32 * 2**10  # within a run
_LONGEST_SKIP = 2**20  # from one member of an archive to the next
# The reader of a table skips other columns, and that of an archive goes from header to header.
_is_table = re.compile(r"\.(parquet|parq|pq|orc)(\?\.\.\.)?$", re.IGNORECASE).search
_is_archive = re.compile(r"\.(tar|zip|npz)(\?\.\.\.)?$", re.IGNORECASE).search


class ReadPattern:
    """A run is a series of reads with no gaps or small ones."""

    def __init__(self, name: str) -> None:
        self._is_table, self._is_archive = bool(_is_table(name)), bool(_is_archive(name))
        self._run_start = self._skips_in_a_row = 0
        self._last_run = _MOST_EXPECTED  # a file that is read from its start is read on

    def note_jump(self, old: int, new: int) -> None:
        gap = new - old
        self._skips_in_a_row = self._skips_in_a_row + 1 if 0 < gap <= _LONGEST_SKIP else 0
        if -BUFFER_SIZE <= gap <= _LONGEST_GAP:
            self._run_start += gap
        else:
            self._run_start, self._last_run = new, old - self._run_start

    def continues(self, end: int, position: int) -> bool:
        """Whether a read at `position` goes on from a block that ends at `end`."""
        return position == end or (self._is_scanning and 0 < position - end < _MOST_EXPECTED)

    def expected_from(self, position: int) -> int:
        """A run is taken to be like the last one, or to go on for a few times its length."""
        if self._is_table or self._is_scanning:
            return _MOST_EXPECTED
        surely_read = self._last_run - BUFFER_SIZE  # the rest may only have filled the buffer
        return min(max(4 * (position - self._run_start), 2 * surely_read), _MOST_EXPECTED)

    @property
    def _is_scanning(self) -> bool:
        return self._is_archive and self._skips_in_a_row > 1
