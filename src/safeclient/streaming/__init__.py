"""mosaicml-streaming datasets that neither stall nor lose samples, on a bounded disk."""

from safeclient.streaming._compat.accelerate import install_accelerate
from safeclient.streaming._dataset import StreamingDataset
from safeclient.streaming._file_dataset import StreamingFileDataset
from safeclient.streaming._install import install
from safeclient.streaming._stream import Stream

__all__ = ["Stream", "StreamingDataset", "StreamingFileDataset", "install", "install_accelerate"]

install.__module__ = install_accelerate.__module__ = __name__
