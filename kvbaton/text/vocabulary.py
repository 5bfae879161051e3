"""Text to token ids and back.

Decoding goes through each token's bytes, so a token reads the same wherever it stands (a SentencePiece word keeps its
leading space), costs the same however long the output is, and never yields part of a character.
"""

import codecs
import re
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..engine.errors import RequestError

_BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CUT_SLACK = 64  # cutting a text may change how the words at the cut are split, by fewer tokens than this


class Vocabulary:
    """One tokenizer's tokens. It never changes, so threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()  # some tokenizer.json files keep these from training
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._added = {token_id: token.content for token_id, token in tokenizer.get_added_tokens_decoder().items()}
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self.added_ids = {text: token_id for token_id, text in self._added.items()}
        self.special_ids = frozenset(i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special)
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, limit: int, *, add_special_tokens: bool) -> list[int]:
        """Tokenize `text`, giving up as soon as a part of it is well over `limit` tokens."""
        num_chars = 8 * (limit + _CUT_SLACK)
        while True:
            # Unlike `encode`, the batch call lets other threads run.
            [encoding] = self._tokenizer.encode_batch_fast([text[:num_chars]], add_special_tokens=add_special_tokens)
            if num_chars >= len(text):
                return list(encoding.ids)
            if len(encoding) > limit + _CUT_SLACK:
                raise RequestError(f"the prompt is longer than this model's maximum context length of {limit} tokens")
            num_chars *= 2

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def label(self, token_id: int) -> str:
        """A token as logprobs name it. Parts of characters are escaped, so that no two of them look alike."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _spell(self, token_id: int) -> bytes:
        if token_id in self._added:
            return str(self._added[token_id]).encode()
        token: str = self._tokenizer.id_to_token(token_id) or ""  # embeddings are often padded beyond the tokenizer
        if self._byte_level and set(token) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[char] for char in token)
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace("▁", " ").encode()


class Detokenizer:
    """The text of one sequence, token by token. Bytes that can never be a character become U+FFFD."""

    def __init__(self, vocabulary: Vocabulary, hidden_ids: Collection[int], before: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._hidden_ids = hidden_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token_id in before[-3:]:  # a prompt given as ids may end inside a character
            self.feed(token_id)

    def feed(self, token_id: int) -> str:
        return "" if token_id in self._hidden_ids else self._decoder.decode(self._vocabulary.token_bytes(token_id))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
