"""The HTTP server."""

from kinrec.utils.errors import require_extra

with require_extra("serve"):
    from kinrec.serving.server import serve

__all__ = ["serve"]
