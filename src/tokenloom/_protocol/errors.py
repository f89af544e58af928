"""Errors that reach a user. Each message is one sentence that names the cause."""


class TokenloomError(Exception):
    """Base of every error that tokenloom raises on purpose."""


class StartupError(TokenloomError):
    """The engine cannot start: a bad setting, checkpoint or machine."""


class RequestError(TokenloomError):
    """One request was refused or failed. `status` is the HTTP status that fits."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class PromptTooLong(RequestError):
    """Some APIs have words of their own for this. `count` may be a phrase, such as "more than 9000"."""

    def __init__(self, message: str, count: int | str, limit: int, param: str = "prompt") -> None:
        super().__init__(message, 400, param)
        self.count = count
        self.limit = limit

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.count, self.limit, self.param)


def log_warning(message: str, *arguments: object) -> None:
    import logging  # not above: a worker seldom logs, and its start would wait for the import

    logging.getLogger("tokenloom").warning(message, *arguments)
