"""A check, and how it ended."""

from collections.abc import Callable
from dataclasses import dataclass

from ..engine.errors import KvbatonError


class CheckError(KvbatonError):
    """Says what a check found wrong."""


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Check:
    name: str
    work: Callable[[], str]  # returns what it found, or raises

    def run(self) -> Result:
        try:
            return Result(self.name, True, self.work())
        except KvbatonError as error:
            return Result(self.name, False, str(error))
        except Exception as error:  # a driver, a compiler or a library may fail in any way, and the report goes on
            return Result(self.name, False, f"{type(error).__name__}: {error}")
