"""How a family refuses a config that it cannot run."""


class UnsupportedError(Exception):
    """Its message is a sentence without a subject: the caller knows the model's name."""

    def __init__(self, what: str, supported: str) -> None:
        super().__init__(f"has {what}, which kvbaton does not implement; it supports {supported}")
