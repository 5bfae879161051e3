"""The cluster's settings: their names, defaults and valid values. A `Config` never changes after it is made."""

import difflib
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from . import vllm_options
from .config_values import (
    Amount,
    AutoCount,
    Count,
    PathOrName,
    Section,
    Size,
    SizeOrZero,
    Text,
    auto_to_none,
    lowercase,
    parse_http_url,
    refuse_bool,
)
from .errors import ConfigError

AUTO = "auto"
COLOCATED = "colocated"
NGRAM = "ngram"
PoolName = Literal["prefill", "decode"]
POOL_NAMES: tuple[PoolName, PoolName] = ("prefill", "decode")
PoolSizes = Mapping[PoolName | None, int]  # in workers
LIVE_KEYS = ("workers", "ratio", "slo", "adapters")
_CHECKPOINT_METHODS = ("awq", "gptq", "compressed-tensors", "mxfp4")  # which vLLM takes as `quantization`


def _parse_quantization(value: Any) -> Any:
    value = lowercase(value)
    if isinstance(value, str) and value.startswith(_CHECKPOINT_METHODS):
        raise ValueError("names a checkpoint's own method, which 'auto' reads from its config.json")
    return value


def _parse_batch_invariant(value: Any) -> Any:
    """False asks for nothing, and so leaves invariance where it is free."""
    return False if lowercase(value) == AUTO else value


def _parse_ratio(value: Any) -> Any:
    value = lowercase(value)
    if value in (None, COLOCATED, AUTO):
        return value
    match = re.fullmatch(r"(\d+)\s*:\s*(\d+)", value) if isinstance(value, str) else None
    if match:
        prefill, decode = map(int, match.groups())
        if prefill > 0 and decode > 0:
            return f"{prefill}:{decode}"
    raise ValueError(f"should be '{COLOCATED}', '{AUTO}' or prefill:decode with at least one of each, such as '1:3'")


class WorkerRange(Section):
    min: Count = 1
    max: Count

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"has min {self.min}, which is more than max {self.max}")
        return self


def _parse_workers(value: Any) -> Any:
    """Pick a count or a range first, so that a mistake is explained once and not for each form."""
    form: Any = WorkerRange if isinstance(value, Mapping | WorkerRange) else AutoCount
    return TypeAdapter(form).validate_python(value)


def _parse_served_names(value: Any) -> Any:
    form: Any = Annotated[tuple[Text, ...], Field(min_length=1)] if isinstance(value, list | tuple) else Text | None
    return TypeAdapter(form).validate_python(value)


def _parse_adapters(value: Any) -> Any:
    if value is None:  # a key with every line under it commented out
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and name.strip() for name in value):
        raise ValueError("should give each adapter a name and a hub id or folder, such as {sql: ./adapters/sql}")
    return value


def _parse_origins(value: Any) -> Any:
    """A browser sends an origin in lower case and with no path, so any other spelling would never match."""
    if value is None:  # a key with every line under it commented out
        return ()
    origins = []
    for written in value if isinstance(value, list | tuple) else [value]:
        origin = str(written).strip().lower().removesuffix("/")
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*?#@\s]+", origin):
            raise ValueError("should list origins such as https://chat.example.com or http://localhost:3000, or '*'")
        origins.append(origin)
    return origins


def _parse_resources(value: Any) -> Any:
    if isinstance(value, Mapping) and any(str(name).upper() in ("CPU", "GPU") for name in value):
        raise ValueError("should name only custom resources of Ray's, as each rank reserves its own CPU and GPU")
    return {} if value is None else value


Workers = Annotated[int | WorkerRange | None, BeforeValidator(_parse_workers)]


class WorkerPool(Section):
    """The workers of one role. A degree that is left out is the whole config's."""

    workers: Workers = None
    tensor_parallel: Count | None = None
    pipeline_parallel: Count | None = None
    accelerator: Text | None = None
    resources: Annotated[dict[Text, Amount], BeforeValidator(_parse_resources)] = Field(default_factory=dict)


class CountRange(NamedTuple):
    least: int
    most: int


class Slo(Section):
    ttft_ms: Amount = 3000
    gap_ms: Amount = 100

    def per_stage(self, num_stages: int) -> "Slo":
        """What each stage of a worker may take, as a step passes through them all."""
        if num_stages == 1:
            return self
        return Slo(ttft_ms=self.ttft_ms / num_stages, gap_ms=self.gap_ms / num_stages)


class Speculation(Section):
    draft: PathOrName | None = None  # NGRAM, or a model
    tokens: Annotated[Count, Field(le=32)] = 8

    @property
    def draft_model(self) -> str | None:
        return None if lowercase(self.draft) == NGRAM else self.draft


class Kv(Section):
    block_size: AutoCount = None
    memory: Annotated[Size | None, BeforeValidator(auto_to_none)] = None
    gpu_memory_utilization: Annotated[Amount, Field(le=1)] = 0.9
    dtype: Annotated[Literal["auto", "fp8", "int8", "int4", "int2"], BeforeValidator(lowercase)] = "auto"
    host_memory: SizeOrZero = 0
    disk_path: PathOrName | None = None
    disk_size: SizeOrZero = 0
    replicate: bool = False
    window: Count | None = None
    sink_tokens: Annotated[int, Field(ge=0), BeforeValidator(refuse_bool)] = 0
    sparse_tokens: Count | None = None

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if bool(self.disk_path) != bool(self.disk_size):
            raise ValueError("needs both disk_path and disk_size, or neither")
        if self.sink_tokens and not self.window:
            raise ValueError("has sink_tokens, which mean nothing without a window")
        if self.sparse_tokens and self.window:
            raise ValueError("has both sparse_tokens and window, which each choose what a token reads: remove either")
        if self.sparse_tokens and self.dtype != "auto":
            raise ValueError(f"has sparse_tokens, which cannot sketch keys of dtype {self.dtype}: remove either")
        return self


class Server(Section):
    host: Text = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), BeforeValidator(refuse_bool)] = 8000  # 0 takes any free port
    processes: AutoCount = None  # front ends
    api_key: Text | None = Field(default=None, repr=False)
    admin_key: Text | None = Field(default=None, repr=False)
    allow_keyless: bool = False  # permits listening beyond loopback without `api_key`
    cors_origins: Annotated[tuple[str, ...], BeforeValidator(_parse_origins)] = ()


class Limits(Section):
    body_size: Size = 16 << 20
    json_depth: Count = 64
    n: Count = 128  # choices in one request: prompts times `n`
    stop_strings: Count = 16
    stop_string_length: Count = 256
    queue_requests: Count = 1024
    queue_tokens: Count = 2_000_000
    waiting_streams: Count = 256


class Tracing(Section):
    otlp_endpoint: Annotated[str | None, BeforeValidator(parse_http_url)] = None


class Timeouts(Section):
    start_s: Amount = 60  # for nodes to appear; downloads and loading do not count
    silence_s: Amount = 5  # a worker that says nothing for this long is replaced
    step_s: Amount = 120  # and so is one whose step takes this long
    transfer_s: Amount = 30
    drain_s: Amount = 30
    idle_s: Amount = 300  # for which a worker has to be spare before it is removed


class Config(Section):
    """The whole config. docs/configuration.md says what each key means."""

    model: PathOrName
    revision: Text | None = None
    served_model_name: Annotated[str | tuple[str, ...] | None, BeforeValidator(_parse_served_names)] = None
    chat_template: PathOrName | None = None
    adapters: Annotated[dict[str, PathOrName], BeforeValidator(_parse_adapters)] = Field(default_factory=dict)
    workers: Workers = None
    ratio: Annotated[str | None, BeforeValidator(_parse_ratio)] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(lowercase)] = "auto"
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(lowercase)] = "auto"
    quantization: Annotated[Literal["auto", "int8", "int4", "fp8"], BeforeValidator(_parse_quantization)] = "auto"
    attention: Annotated[Literal["auto", "flash-attn", "flash-attn-4", "triton"], BeforeValidator(lowercase)] = "auto"
    batch_invariant: Annotated[bool, BeforeValidator(_parse_batch_invariant)] = False
    tensor_parallel: Count = 1
    pipeline_parallel: Count = 1
    prefill: WorkerPool | None = None
    decode: WorkerPool | None = None
    max_model_len: AutoCount = None
    max_batch: AutoCount = None
    chunk_tokens: AutoCount = None
    local_prefill: Annotated[Literal["auto", "never"], BeforeValidator(lowercase)] = "auto"
    long_prefill: Annotated[Literal["auto", "never"], BeforeValidator(lowercase)] = "auto"
    cores: Annotated[Literal["shared", "divided"], BeforeValidator(lowercase)] = "shared"
    slo: Slo = Slo()
    speculation: Speculation = Speculation()
    kv: Kv = Kv()
    server: Server = Server()
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    tracing: Tracing = Tracing()
    state_dir: PathOrName | None = None

    @model_validator(mode="after")
    def _check_adapter_names(self) -> Self:
        for name in self.served_names:
            if name in self.adapters:
                raise ValueError(f"has an adapter named {name!r}, which is a name of the model itself")
        return self

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        if self.has_pools and (self.workers or self.ratio):
            raise ValueError("has pools beside `workers` or `ratio`: give prefill.workers and decode.workers instead")
        decoding = self.of_pool("decode" if self.has_pools else None)
        if self.speculation.draft is not None and decoding.pipeline_parallel > 1:
            raise ValueError("has speculation.draft, which workers that decode in stages cannot use: remove either")
        return self

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise ConfigError("; ".join(_explain(problem) for problem in error.errors())) from None

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """This config with live changes. Any other key may be given too, but only with the value that it has."""
        names_in_force = {"model": self.model, "served_model_name": self.served_model_name}
        given = self.parse(names_in_force | {lowercase(key): value for key, value in changes.items()})
        old_values = _flatten(self.model_dump())
        new_values = _flatten(given.model_dump(exclude_unset=True))
        changed_keys = [key for key, value in new_values.items() if value != old_values.get(key)]
        live_keys = [*LIVE_KEYS, *(f"{name}.workers" for name in POOL_NAMES if self.has_pools)]
        fixed_keys = [key for key in changed_keys if not {key, key.partition(".")[0]}.intersection(live_keys)]
        if fixed_keys:
            names = ", ".join(fixed_keys)
            raise ConfigError(f"changing {names} needs a restart; only {', '.join(live_keys)} change live")
        live_values: dict[str, Any] = {
            "slo": self.slo.model_copy(update=given.slo.model_dump(exclude_unset=True)),
            "adapters": given.adapters if gives_key(changes, "adapters") else self.adapters,
        }
        if self.has_pools:
            return self.model_copy(update=live_values | self._resized_pools(given))
        live_values["workers"] = given.workers or self.workers
        live_values["ratio"] = given.ratio if "ratio" in new_values else self.ratio
        return self.model_copy(update=live_values)

    def _resized_pools(self, given: "Config") -> dict[PoolName, WorkerPool]:
        """A pool's workers keep their role, so a ratio can only say how many of each there are to be."""
        if given.workers or given.ratio in (AUTO, COLOCATED):
            raise ConfigError(
                "this cluster has a pool for each role: set prefill.workers and decode.workers, each to a count or to "
                "a range that it scales within"
            )
        counts = [given.pool(name).workers for name in POOL_NAMES]
        if given.ratio is not None:
            counts = [int(count) for count in given.ratio.split(":")]
        pools = {name: self.pool(name) for name in POOL_NAMES}
        for name, count in zip(POOL_NAMES, counts, strict=True):
            if count is not None:
                pools[name] = pools[name].model_copy(update={"workers": count})
        return pools

    # Pools. A cluster without any has one kind of worker, whose pool is named None.

    @property
    def has_pools(self) -> bool:
        return self.prefill is not None or self.decode is not None

    @property
    def pool_names(self) -> tuple[PoolName | None, ...]:
        return POOL_NAMES if self.has_pools else (None,)

    def pool(self, name: PoolName | None) -> WorkerPool:
        """As it is written."""
        if name is None:
            return WorkerPool()
        return (self.prefill if name == "prefill" else self.decode) or WorkerPool()

    def of_pool(self, name: PoolName | None) -> Self:
        """The config as that pool's workers load with it: the degrees at its top are theirs."""
        if name is None:
            return self
        changes: dict[str, Any] = {each: self.pool(each).model_copy(update=self._degrees(each)) for each in POOL_NAMES}
        return self.model_copy(update=changes | self._degrees(name))

    def _degrees(self, name: PoolName) -> dict[str, int]:
        pool = self.pool(name)
        return {
            "tensor_parallel": pool.tensor_parallel or self.tensor_parallel,
            "pipeline_parallel": pool.pipeline_parallel or self.pipeline_parallel,
        }

    def count_range(self, name: PoolName | None) -> CountRange:
        """How many workers the pool has. One that nothing gives a number has one."""
        if name is None:
            return CountRange(self.written_workers or 1, self.most_workers or 1)
        workers = self.pool(name).workers or 1
        if isinstance(workers, WorkerRange):
            return CountRange(workers.min, workers.max)
        return CountRange(workers, workers)

    @property
    def num_ranks(self) -> int:
        """In one worker."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def has_stages(self) -> bool:
        """Whether any pool's workers do."""
        return any(self.of_pool(name).pipeline_parallel > 1 for name in self.pool_names)

    @property
    def shares_cores(self) -> bool:
        """Neighbours share with their like, rank by rank, so all must be alike and each on one node."""
        return self.cores == "shared" and not (self.has_stages or self.reslices)

    @property
    def reslices(self) -> bool:
        """Whether the pools divide the model among their ranks in different ways."""
        return self.has_pools and self._degrees("prefill") != self._degrees("decode")

    @property
    def served_names(self) -> tuple[str, ...]:
        """The names by which a request may ask for the model. Responses use the first."""
        if isinstance(self.served_model_name, tuple):
            return self.served_model_name
        return (self.served_model_name or self.model,)

    @property
    def written_workers(self) -> int | None:
        """How many start: `workers`, its `min`, or the counts of a written ratio. None leaves it to the hardware."""
        if self.has_pools:
            return sum(self.count_range(name).least for name in POOL_NAMES)
        if isinstance(self.workers, WorkerRange):
            return self.workers.min
        if self.workers is not None:
            return self.workers
        if self.ratio is None or self.ratio in (COLOCATED, AUTO):
            return None
        return sum(map(int, self.ratio.split(":")))

    @property
    def most_workers(self) -> int | None:
        if self.has_pools:
            return sum(self.count_range(name).most for name in POOL_NAMES)
        return self.workers.max if isinstance(self.workers, WorkerRange) else self.written_workers


def gives_key(settings: Mapping[str, Any], key: str) -> bool:
    """Whether the settings have this key, in any letter case."""
    return key in map(lowercase, settings)


def num_prefill_workers(ratio: str | None, num_workers: int) -> int:
    """How many of the workers only prefill: the ratio, rounded to keep one of each role. 0 means colocated."""
    if ratio == COLOCATED or num_workers < 2:
        return 0
    if ratio is None or ratio == AUTO:
        ratio = "1:1"
    prefill, decode = map(int, ratio.split(":"))
    rounded = math.floor(num_workers * prefill / (prefill + decode) + 0.5)  # `round` would take a half to even
    return min(max(1, rounded), num_workers - 1)


def _flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by dotted key, such as `kv.memory`."""
    flat = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat.update({f"{name}.{key}": inner_value for key, inner_value in value.items()})
        else:
            flat[name] = value
    return flat


def key_types(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key with its type."""
    types: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        types[prefix + name] = field.annotation
        for option in get_args(field.annotation) or [field.annotation]:
            if isinstance(option, type) and issubclass(option, Section):
                types |= key_types(option, f"{prefix}{name}.")
    return types


def _nearest(word: str, choices: list[str]) -> str:
    return difflib.get_close_matches(word, choices, n=1, cutoff=0)[0]


def _explain(problem: ErrorDetails) -> str:
    """One of pydantic's errors as a sentence that names the key, and the likely fix."""
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        hint = vllm_options.hint_for(key)
        if hint is not None:
            return f"'{key}' is a key of vLLM's: {hint}"
        known_keys = list(key_types())
        in_other_sections = [known for known in known_keys if known.rpartition(".")[2] == problem["loc"][-1]]
        return f"unknown key '{key}': did you mean '{_nearest(key, in_other_sections or known_keys)}'?"
    if problem["type"] == "missing":
        return f"'{key}' is required"

    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "model_type":
        reason = "should be a group of keys"
    if problem["type"] == "literal_error":
        choices = list(get_args(key_types()[key]))
        reason += f": did you mean '{_nearest(str(problem['input']), choices)}'?"
    may_hold_a_secret = key == "server" or key.endswith("_key") or isinstance(problem["input"], Mapping)
    if may_hold_a_secret:
        return f"'{key or 'the config'}' {reason}"
    return f"'{key}' is {problem['input']!r}, but {reason}"
