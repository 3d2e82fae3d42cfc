"""What a product imports to assign users and send events. It needs only the standard library."""

from quantab_platform.client.client import Client
from quantab_platform.client.outbox import OutboxState

__all__ = ["Client", "OutboxState"]
