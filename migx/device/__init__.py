"""The tile device: its parameters, the plans that run on it, and the launch cache."""

from migx.device.device import Device, current_device, get_active_device, get_entered_device
from migx.device.launch_cache import empty_cache
from migx.device.plan import Plan, Vertex

__all__ = ["Device", "Plan", "Vertex", "current_device", "empty_cache", "get_active_device", "get_entered_device"]
