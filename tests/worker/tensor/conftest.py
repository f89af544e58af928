from tests.frontend.control.conftest import new, old, on_new, on_old, threads, trained

__all__ = ["new", "old", "on_new", "on_old", "threads", "trained"]
