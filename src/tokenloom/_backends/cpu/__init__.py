"""The CPU back end: the op interface on the native core."""
