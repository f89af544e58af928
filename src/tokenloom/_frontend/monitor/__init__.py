"""Watches requests on an operator's behalf: statistics, the log, traces and crash dumps."""

from tokenloom._frontend.monitor.monitor import Monitor
from tokenloom._frontend.monitor.record import ReceivedRequest

__all__ = ["Monitor", "ReceivedRequest"]
