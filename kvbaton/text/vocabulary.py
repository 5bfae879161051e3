"""Text to token ids and back.

Decoding goes through each token's bytes, so a token reads the same wherever it stands (a SentencePiece word keeps its
leading space), costs the same however long the output is, and never yields part of a character.
"""

import codecs
import re
from collections.abc import Collection, Sequence

import msgspec
from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..engine.errors import ContextLengthError

# A byte-level tokenizer writes each byte as one printable symbol.
_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's token for one byte
_CUT_SLACK = 64  # cutting a text may change how the words at the cut are split, by fewer tokens than this
_CHARS_PER_TOKEN = 8  # generous, so that a prompt that fits is seldom tokenized twice
_MAX_UNFINISHED_BYTES = 3  # of a character in UTF-8


class _DecoderJson(msgspec.Struct):
    type: str
    decoders: list["_DecoderJson"] = []  # the steps of a `Sequence`

    def is_byte_level(self) -> bool:
        return self.type == "ByteLevel" or any(step.is_byte_level() for step in self.decoders)


class _TokenizerJson(msgspec.Struct):
    """The part of tokenizer.json that says how tokens are spelled."""

    decoder: _DecoderJson | None = None


class Vocabulary:
    """One tokenizer's tokens. A vocabulary never changes, so threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()  # some tokenizer.json files keep these from training
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        decoder = msgspec.json.decode(tokenizer.to_str(), type=_TokenizerJson).decoder
        self._is_byte_level = decoder is not None and decoder.is_byte_level()
        added_tokens = tokenizer.get_added_tokens_decoder()
        self._added_texts: dict[int, str] = {token_id: token.content for token_id, token in added_tokens.items()}
        self.added_ids = {text: token_id for token_id, text in self._added_texts.items()}
        self.special_ids = frozenset(token_id for token_id, token in added_tokens.items() if token.special)
        self._spellings: dict[int, bytes] = {}

    def encode(self, text: str, limit: int, *, add_special_tokens: bool) -> list[int]:
        """Tokenize `text`, giving up as soon as a part of it is well over `limit` tokens."""
        num_chars = _CHARS_PER_TOKEN * (limit + _CUT_SLACK)
        while True:
            # Unlike `encode`, the batch call lets other threads run.
            [encoding] = self._tokenizer.encode_batch_fast([text[:num_chars]], add_special_tokens=add_special_tokens)
            if num_chars >= len(text):
                return list(encoding.ids)
            if len(encoding) > limit + _CUT_SLACK:
                raise ContextLengthError(
                    f"the prompt is longer than this model's maximum context length of {limit} tokens"
                )
            num_chars *= 2

    def with_special_tokens(self, token_ids: Sequence[int]) -> list[int]:
        """`token_ids` between whatever the tokenizer puts around every text, such as BOS."""
        sample = self._tokenizer.encode("a", add_special_tokens=True)
        places = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return [*sample.ids[: places[0]], *token_ids, *sample.ids[places[-1] + 1 :]]

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of the tokens, special ones included."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._spellings:
            self._spellings[token_id] = self._spell(token_id)
        return self._spellings[token_id]

    def label(self, token_id: int) -> str:
        """A token as logprobs name it. Parts of characters are escaped, so that no two of them look alike."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _spell(self, token_id: int) -> bytes:
        """Added tokens go through the decoder as any others do."""
        is_added = token_id in self._added_texts
        token = self._added_texts[token_id] if is_added else self._tokenizer.id_to_token(token_id)
        if token is None:  # embeddings are often padded beyond the tokenizer
            return b""
        if not self._is_byte_level:
            return _sentencepiece_bytes(token)
        data = _byte_level_bytes(token)
        if is_added and not _is_utf8(data):  # a word such as "café", whose letters only look like symbols of bytes
            return token.encode()
        return data


def _sentencepiece_bytes(token: str) -> bytes:
    if match := _FALLBACK_BYTE.fullmatch(token):
        return bytes.fromhex(match[1])
    return token.replace("▁", " ").encode()


def _byte_level_bytes(token: str) -> bytes:
    if set(token) <= _BYTE_OF_SYMBOL.keys():
        return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in token)
    return token.encode()


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


class Detokenizer:
    """The text of one sequence, token by token. Bytes that can never be a character become U+FFFD."""

    def __init__(self, vocabulary: Vocabulary, hidden_ids: Collection[int], prompt: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._hidden_ids = hidden_ids
        self._unfinished = b""  # the start of a character
        for token_id in prompt[-_MAX_UNFINISHED_BYTES:]:  # a prompt given as ids may end inside a character
            self.feed(token_id)

    def feed(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        data = self._unfinished + self._vocabulary.token_bytes(token_id)
        text, num_used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[num_used:]
        return text

    def flush(self) -> str:
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
