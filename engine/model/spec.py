"""What a checkpoint describes, as plain data. The head works it out once, so workers never import transformers."""

from dataclasses import dataclass, field, replace

from ..errors import StartError


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    max_positions: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, how many positions a token sees, its own included; None is all
    norm_eps: float
    rope_frequencies: tuple[float, ...] = field(repr=False)  # radians per position, for each of head_dim / 2 pairs
    rope_scale: float = 1.0  # multiplies both cosine and sine
    qk_norm: bool = False  # each head of the queries and keys is normalized before it is rotated
    biased: tuple[str, ...] = ()  # the projections that add a bias, such as "q_proj"
    tied_head: bool = False
    dtype: str = "bfloat16"  # as the checkpoint declares it
    sink_tokens: int = 0  # how many first positions every token sees, in every layer, beside its window

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def window(self) -> int | None:
        """The widest, if every layer slides."""
        return None if None in self.windows else max(window or 0 for window in self.windows)

    def narrowed(self, window: int | None, sink_tokens: int) -> "ModelSpec":
        """The model as `kv.window` and `kv.sink_tokens` make it."""
        if window is None:
            return self
        return replace(self, windows=tuple(min(own or window, window) for own in self.windows), sink_tokens=sink_tokens)

    def shard(self, num_ranks: int) -> "ModelSpec":
        """The sizes that one of `num_ranks` ranks holds. KV heads are replicated when ranks outnumber them."""
        if not self._splits(num_ranks):
            valid = ", ".join(str(count) for count in range(1, self.num_heads + 1) if self._splits(count))
            raise StartError(
                f"tensor_parallel is {num_ranks}, which cannot evenly split this model's {self.num_heads} heads, "
                f"{self.num_kv_heads} KV heads and MLP of {self.intermediate_size}: use one of {valid}"
            )
        return replace(
            self,
            num_heads=self.num_heads // num_ranks,
            num_kv_heads=max(1, self.num_kv_heads // num_ranks),
            intermediate_size=self.intermediate_size // num_ranks,
        )

    def _splits(self, num_ranks: int) -> bool:
        kv_splits = self.num_kv_heads % num_ranks == 0 or num_ranks % self.num_kv_heads == 0
        return kv_splits and self.num_heads % num_ranks == 0 and self.intermediate_size % num_ranks == 0


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user wrote it
    revision: str | None  # the hub commit; None for a folder
    folder: str | None  # absolute, as workers have another working directory; None for a hub model
    weight_files: tuple[str, ...]
    family: str
    spec: ModelSpec
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, float]  # only those that generation_config.json sets
    tokenizer_json: str = field(repr=False)
    draft: "Checkpoint | None" = None  # the model that guesses for this one
