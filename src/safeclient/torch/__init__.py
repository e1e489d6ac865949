"""S3 in a plain PyTorch DataLoader."""

from safeclient.torch._dataset import S3Dataset
from safeclient.torch._webdataset import install_webdataset

__all__ = ["S3Dataset", "install_webdataset"]
