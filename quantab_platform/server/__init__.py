"""The HTTP collector and the pages, as an ASGI app."""

from quantab_platform.server.app import create_app
from quantab_platform.server.refusals import Limits

__all__ = ["Limits", "create_app"]
