"""Sizes the pod, container or process that a flow run starts in, and learns from it."""
