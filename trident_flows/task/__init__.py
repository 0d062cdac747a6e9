"""`@trident_task` and `current_grant`."""

from trident_flows.task.decorator import trident_task
from trident_flows.task.scope import current_grant

__all__ = ["current_grant", "trident_task"]
