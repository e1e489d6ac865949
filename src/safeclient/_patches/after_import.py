"""Acting on a library once the program imports it, without importing it ourselves.

The hook is defined outside the package, since `safeclient.pth` needs it too.
"""

from _safeclient_startup import after_import

__all__ = ["after_import"]
