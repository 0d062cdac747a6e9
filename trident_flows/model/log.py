"""The logger that everything of ours writes to."""

import logging

logger = logging.getLogger("trident_flows")
