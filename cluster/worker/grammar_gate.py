"""Holds back a sequence's commands until its grammar is compiled, so that no step waits for a compiler.

A grammar is compiled once, and kept while any sequence has it and for a while after. Like the worker, the gate has no
thread: its caller does the compiling.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from ...engine.step import SequenceId
from ..messages import AdvanceStage, Announce, Command, Prefill, Receive, Release, StopStage

_NUM_IDLE = 16  # compiled grammars that no sequence has


class _Stage(Enum):
    WANTED = auto()
    COMPILING = auto()
    READY = auto()


@dataclass
class _Grammar:
    stage: _Stage = _Stage.WANTED
    sequences: dict[SequenceId, list[Command]] = field(default_factory=dict)  # each with the commands that wait


class GrammarGate:
    def __init__(self, on_wanted: Callable[[], None], forget: Callable[[str], None]) -> None:
        """`on_wanted` is to bring about one call of `begin_compiling`, later."""
        self._on_wanted = on_wanted
        self._forget = forget
        self._grammars: dict[str, _Grammar] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._of_sequence: dict[SequenceId, str] = {}

    def holds(self, command: Command) -> bool:
        """Whether the command has to wait. Show it every command, in order."""
        if isinstance(command, Prefill | Receive) and command.request.sampling.grammar is not None:
            self._add(command.sequence_id, command.request.sampling.grammar)
        if not self._of_sequence:
            return False
        if isinstance(command, Release):
            self._remove(command.sequence_id)
            return False
        if not isinstance(command, Prefill | Receive | Announce | AdvanceStage | StopStage):
            return False
        text = self._of_sequence.get(command.sequence_id)
        if text is None or self._grammars[text].stage is _Stage.READY:
            return False
        self._grammars[text].sequences[command.sequence_id].append(command)
        return True

    def begin_compiling(self) -> str | None:
        """The next grammar that is still wanted. The shortest goes first."""
        wanted = [text for text, grammar in self._grammars.items() if grammar.stage is _Stage.WANTED]
        text = min(wanted, key=len, default=None)
        if text is not None:
            self._grammars[text].stage = _Stage.COMPILING
        return text

    def end_compiling(self, text: str) -> list[Command]:
        """Returns the commands that were waiting."""
        grammar = self._grammars[text]
        grammar.stage = _Stage.READY
        commands = [command for waiting in grammar.sequences.values() for command in waiting]
        grammar.sequences = {sequence_id: [] for sequence_id in grammar.sequences}
        self._settle(text)
        return commands

    def drop_all(self) -> None:
        for sequence_id in list(self._of_sequence):
            self._remove(sequence_id)

    def _add(self, sequence_id: SequenceId, text: str) -> None:
        if text not in self._grammars:
            self._grammars[text] = _Grammar()
            self._on_wanted()
        self._idle.pop(text, None)
        self._grammars[text].sequences[sequence_id] = []
        self._of_sequence[sequence_id] = text

    def _remove(self, sequence_id: SequenceId) -> None:
        text = self._of_sequence.pop(sequence_id, None)
        if text is not None:
            del self._grammars[text].sequences[sequence_id]
            self._settle(text)

    def _settle(self, text: str) -> None:
        grammar = self._grammars[text]
        if grammar.sequences or grammar.stage is _Stage.COMPILING:
            return
        if grammar.stage is _Stage.WANTED:
            del self._grammars[text]
            return
        self._idle[text] = None
        if len(self._idle) > _NUM_IDLE:
            oldest, _ = self._idle.popitem(last=False)
            del self._grammars[oldest]
            self._forget(oldest)
