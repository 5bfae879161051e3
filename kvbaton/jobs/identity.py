"""Names the model that this cluster loaded, so that no job gets half of its answers from another.

A hub model is named by its commit, and a folder by the content of its files, so a copy is the same model. The files
are read only once a job needs the name. A `chat_template` or a `quantization` in the config makes it another
model. An adapter is named by its digest, which a job stores before the first item with that adapter starts.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from ..engine.model.spec import Checkpoint

# Stored jobs hold a digest of these, so a change to the list would pause them.
_SMALL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
)


class Model:
    def __init__(self, checkpoint: Checkpoint, quantization: str = "auto") -> None:
        self.name = checkpoint.folder or f"{checkpoint.name}@{checkpoint.revision}"
        self._revision = checkpoint.revision
        self._suffix = ""
        if checkpoint.chat_template is not None:
            digest = hashlib.sha256(checkpoint.chat_template.encode()).hexdigest()
            self._suffix = f" with chat template {digest[:12]}"
        if quantization != "auto" and checkpoint.spec.scheme is None:
            self._suffix += f" in {quantization}"
        self.name += self._suffix
        names = (*checkpoint.weight_files, *_SMALL_FILES)
        self._paths = [Path(checkpoint.folder, name) for name in names] if checkpoint.folder else []
        self._loaded = self._stamps()

    async def identity(self) -> str:
        files_identity = self._revision or await asyncio.shield(self._hashing)
        return files_identity + self._suffix

    @cached_property
    def _hashing(self) -> asyncio.Task[str]:
        return asyncio.create_task(asyncio.to_thread(self._hash))

    def _hash(self) -> str:
        with contextlib.suppress(OSError), ThreadPoolExecutor(4) as hashers:
            digests = list(hashers.map(_digest, self._loaded))
            if self._stamps() == self._loaded:
                return hashlib.sha256(b"".join(digests)).hexdigest()
        # The files are no longer those that the workers loaded, whose stamps are all that is left to name them by.
        return hashlib.sha256(repr(self._loaded).encode()).hexdigest()

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        stamps = {}
        for path in self._paths:
            with contextlib.suppress(OSError):
                stamps[path] = ((status := path.stat()).st_size, status.st_mtime_ns)
        return stamps


def missing_adapter(used: Mapping[str, str], served: Mapping[str, str]) -> str | None:
    """Why a job that has used these adapters cannot go on with those that are served. Both are digests, by name."""
    for name, digest in used.items():
        if name not in served:
            return f"it uses the adapter {name!r}, which this cluster does not serve: add that to finish it"
        if served[name] != digest:
            return f"the adapter {name!r} has changed since the job first used it: serve the old one to finish it"
    return None


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
