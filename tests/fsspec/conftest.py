import pytest

pytest.importorskip("fsspec")
