"""A request as the cluster sees it, and what comes back. Text ends above this layer: here there are only token ids."""

from enum import StrEnum

from msgspec import Struct


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How each token is chosen. A position's random number depends on `seed` and that position alone."""

    seed: int = 0  # 0 <= seed < 2**64
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_ids: tuple[int, ...] = ()  # if there are any, no other token is sampled
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output may not hold
    stop_ids: frozenset[int] = frozenset()  # the model's EOS ids are among them, unless the user ignores EOS
    min_tokens: int = 0  # no stop id is sampled before the output has this many tokens
    grammar: str | None = None  # in llguidance's serialized form
    grammar_start: tuple[int, ...] = ()  # what the grammar reads before the output: a message that is being continued
    num_logprobs: int | None = None  # how many alternatives to report beside each token; None reports nothing

    @property
    def has_penalty(self) -> bool:
        return self.presence_penalty != 0 or self.frequency_penalty != 0 or self.repetition_penalty != 1

    @property
    def needs_history(self) -> bool:
        """Whether sampling a token depends on the tokens before it, other than through the logits."""
        return self.has_penalty or self.grammar is not None or bool(self.bad_words)


class Request(Struct, frozen=True, omit_defaults=True):
    prompt: tuple[int, ...]
    max_tokens: int  # at least 1, and counts `output`
    sampling: Sampling = Sampling()
    output: tuple[int, ...] = ()  # already generated and delivered: a replay goes on from here
    cache_salt: str = ""
    score_prompt: bool = False  # report the prompt's own logprobs; this bypasses the prefix cache
    num_prompt_logprobs: int = 0  # how many alternatives to report beside each of those
    background: bool = False  # a job's item, which gives way to interactive requests
    priority: int = 0  # the lower goes first, among interactive requests or among items
    # Other requests begin with these same tokens, or with one more: the choices of one prompt, or a beam's next steps.
    # Those submitted together run on one worker, and share even the partial last block, by copying it.
    forks: bool = False
    adapter: str | None = None  # the digest of its content, never its name
    shared_fields: dict[str, int] | None = None  # only on a connection, as cluster/shared_fields.py says

    @property
    def is_beam_step(self) -> bool:
        """Whether the request is a beam search's step after the first, and so decoding in all but name."""
        return self.forks and bool(self.output)


class Logprobs(Struct, frozen=True, array_like=True):
    """One position's finite log-probabilities, from the model's raw distribution."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token id, logprob), most likely first
    rank: int | None = None  # of a prompt's token, where the likeliest is 1


class Finish(StrEnum):
    STOP = "stop"  # the last token is one of `stop_ids`
    LENGTH = "length"
    ERROR = "error"


class Failure(StrEnum):
    """Why a request that had been accepted ended with an error."""

    RULES = "rules"  # its grammar outgrew a limit, or its rules left no token. Only this is the request's own fault
    LOGITS = "logits"
    TOO_LONG = "too_long"
    KILLED_WORKERS = "killed_workers"
    NO_WORKERS = "no_workers"
    ADAPTER = "adapter"
    ROUTER = "router"
    INTERNAL = "internal"


class Span(Struct, frozen=True, array_like=True):
    """A phase of a request that has ended, on the monotonic clock of the head's node."""

    name: str
    start_ms: float
    end_ms: float
    worker: int | None = None


class Trace(Struct, frozen=True):
    """Where a request ran and where its time went. The router makes a new one as the request advances."""

    prefill_worker: int | None = None
    decode_worker: int | None = None
    link: str | None = None
    blocks_moved: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    handoff_ms: float = 0.0
    cached_tokens: int = 0
    pipeline_workers: tuple[int, ...] = ()  # that computed the prompt together, by layer; `prefill_worker` is the last
    replays: int = 0
    spans: tuple[Span, ...] = ()


class Update(Struct, frozen=True, omit_defaults=True):
    """The next token of a request, or its failure. The last update, and only the last, has `finish`."""

    token_id: int | None  # None only with Finish.ERROR
    logprobs: Logprobs | None = None
    prompt_logprobs: tuple[Logprobs, ...] = ()  # with the first token: one for each prompt token but the first
    finish: Finish | None = None
    error: str | None = None
    trace: Trace | None = None  # from the router: with its first update, and again if it has changed since
    failure: Failure | None = None  # with `error`

    @classmethod
    def of_failure(cls, failure: Failure, error: str) -> "Update":
        return cls(None, finish=Finish.ERROR, error=error, failure=failure)

    @property
    def is_bare(self) -> bool:
        """Whether it is a token and nothing else."""
        return self.token_id is not None and self == Update(self.token_id)


# Nearly every update is bare, and passes through the head as its token's id alone.
PackedUpdate = int | Update


def unpack(update: PackedUpdate) -> Update:
    return Update(update) if isinstance(update, int) else update
