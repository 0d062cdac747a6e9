"""Steers Ray Data pipelines while they run. docs/ray-data.md is the manual."""

from trident_flows.ray_data.adapter import adapt

__all__ = ["adapt"]
