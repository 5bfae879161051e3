"""Finds a model's files, in a folder or at one commit on the hub. A file in the hub's cache needs no network."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import huggingface_hub as hub
from huggingface_hub import errors

from ..errors import StartError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",  # the only one of that folder that transformers picks by itself
)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    revision: str | None  # a commit, unless there is a folder
    folder: str | None
    unchecked: list[str] = field(default_factory=list)  # the files that `find` could not ask the hub about

    @classmethod
    def resolve(cls, model: str, revision: str | None, config_file: str = "config.json") -> Self:
        path = Path(model).expanduser()
        if path.is_dir():
            if revision is not None:
                raise StartError(f"revision is {revision!r}, but {model} is a folder: only hub models have revisions")
            return cls(model, None, str(path.resolve()))
        with _explained(model, config_file):
            config_path = Path(hub.hf_hub_download(model, config_file, revision=revision))
        commit = config_path.parent.name  # the cache names a snapshot's folder by its commit
        return cls(model, commit, None)

    def find(self, file: str) -> Path | None:
        """Download a file that the model may lack. A hub that answers with an error is a StartError.

        With no hub at all, a cached model must still start. So a file that is not cached is then noted in `unchecked`.
        """
        if self.folder is not None:
            path = Path(self.folder, file)
            return path if path.is_file() else None
        cached = self._cached(file)
        if isinstance(cached, str):
            return Path(cached)
        known_to_be_absent = cached is not None  # the cache also remembers what does not exist
        if known_to_be_absent:
            return None
        if not self._hub_is_reachable:
            self.unchecked.append(file)
            return None
        with _explained(self.name, file):
            try:
                return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
            except errors.EntryNotFoundError as error:
                if _is_404(error):
                    return None
                raise

    def require(self, file: str) -> Path:
        """Download a file. The hub's library shows progress, and locks so that only one process does the work."""
        if self.folder is None:
            with _explained(self.name, file):
                return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        path = self.find(file)
        if path is None:
            raise StartError(f"{self.folder} has no {file}")
        return path

    def list_weights(self) -> tuple[str, ...]:
        """The files that hold the weights, having checked that they can be had. It downloads only their index."""
        if self._is_local(WEIGHTS):
            return (WEIGHTS,)
        index = self.find(INDEX)
        files = tuple(sorted(set(read_index(index).values()))) if index else (WEIGHTS,)
        missing = [file for file in files if not self._is_local(file)]
        if missing:
            if self.folder is not None:
                raise StartError(f"{self.folder} has no {', '.join(missing)}; weights must be in safetensors format")
            with _explained(self.name, missing[0]):  # a gated model may show its config and still keep its weights
                hub.get_hf_file_metadata(hub.hf_hub_url(self.name, missing[0], revision=self.revision))
        return files

    def fetch_tokenizer(self) -> Path:
        """The folder with the tokenizer's files. Given a hub id, transformers would ask the hub at every start."""
        vocabulary = self._find_vocabulary()
        for file in _TOKENIZER_FILES:
            self.find(file)
        if vocabulary.name == "vocab.json":
            self.find("merges.txt")
        return vocabulary.parent

    def _find_vocabulary(self) -> Path:
        for file in _VOCABULARIES:
            path = self.find(file)
            if path is not None:
                return path
        if self.unchecked:
            raise StartError(f"the tokenizer of {self.name} is not cached, and the hub cannot be reached")
        raise StartError(f"{self.name} has no tokenizer: found none of {', '.join(_VOCABULARIES)}")

    @cached_property
    def _hub_is_reachable(self) -> bool:
        """The hub is asked once, without retries: a download would spend minutes on each file that may not exist."""
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self.name, "config.json", revision=self.revision))
        except errors.HfHubHTTPError:  # it answers, so each file can get an answer of its own
            return True
        except Exception:  # whichever HTTP client the hub's library uses, its errors pass through
            return False
        return True

    def _cached(self, file: str) -> object:
        return hub.try_to_load_from_cache(self.name, file, revision=self.revision)

    def _is_local(self, file: str) -> bool:
        if self.folder is None:
            return isinstance(self._cached(file), str)
        return self.find(file) is not None


def read_index(path: Path) -> dict[str, str]:
    """The file that holds each tensor."""
    try:
        return dict(json.loads(path.read_bytes())["weight_map"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartError(f"{path} is not a safetensors index: {error!r}") from error


def _is_404(error: errors.EntryNotFoundError) -> bool:
    # A mirror's plain 404 lacks the hub's own header, and so comes wrapped as a failure to connect.
    http_error = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
    return isinstance(http_error, errors.HfHubHTTPError) and http_error.response.status_code == 404


@contextmanager
def _explained(model: str, file: str) -> Iterator[None]:
    """Turns the hub's errors into StartErrors that say what to do."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise StartError(
            f"{model} is gated: accept its terms at https://huggingface.co/{model}, "
            "then run `hf auth login` or set HF_TOKEN on every node"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartError(f"{model} has no such revision on the hub") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartError(f"{model} is neither a folder nor a hub model (a private one needs HF_TOKEN)") from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise StartError(f"{model} is not a folder, its {file} is not cached, and the hub cannot be reached") from error
    except errors.EntryNotFoundError as error:
        raise StartError(f"{model} has no {file} on the hub") from error
    except StartError:
        raise
    except Exception as error:  # a full disk, or any error of the hub's HTTP client
        raise StartError(f"could not fetch {file} of {model}: {error}") from error
