"""How much faster each tile was than its kernel's default, remembered from one start to the next.

It is only a cache. A file that is missing, damaged or of another version counts as empty, and one that cannot be
written is done without.
"""

import contextlib
import secrets
from collections.abc import Mapping
from pathlib import Path

import msgspec

_VERSION = 1  # it must change with the file's form, and should when a kernel's speed does


class _File(msgspec.Struct):
    version: int
    cards: dict[str, dict[str, float]]  # each card's speedups, by shape and tile


class Speedups:
    def __init__(self, path: Path, card: str) -> None:
        self._path = path
        self._card = card
        self.known = self._read().get(card, {})

    def add(self, speedups: Mapping[str, float]) -> None:
        """Of two workers that write at the same moment, one's figures are lost, and will be measured again."""
        if not speedups:
            return
        self.known.update(speedups)
        cards = self._read()
        cards.setdefault(self._card, {}).update(speedups)
        with contextlib.suppress(OSError):
            self._write(msgspec.json.encode(_File(_VERSION, cards)))

    def _read(self) -> dict[str, dict[str, float]]:
        try:
            file = msgspec.json.decode(self._path.read_bytes(), type=_File)
        except (OSError, ValueError, msgspec.DecodeError):
            return {}
        return file.cards if file.version == _VERSION else {}

    def _write(self, content: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            partial.write_bytes(content)
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
