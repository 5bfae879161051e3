"""The cluster's settings: their names, defaults and valid values. A `Config` never changes after it is made."""

import difflib
import math
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from .errors import ConfigError

AUTO = "auto"
COLOCATED = "colocated"
NGRAM = "ngram"
LIVE_KEYS = ("workers", "ratio", "slo")
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}


def _fold(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _auto(value: Any) -> Any:
    return None if _fold(value) == AUTO else value


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return _no_bool(value)
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", _fold(value))
    if match is None or match[2] not in _UNITS:
        raise ValueError("should be a size such as 512MiB or 2GB")
    return int(float(match[1]) * _UNITS[match[2]])


def _ratio(value: Any) -> Any:
    if _fold(value) in (None, COLOCATED, AUTO):
        return _fold(value)
    match = re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", value) if isinstance(value, str) else None
    if match is None or not int(match[1]) or not int(match[2]):
        raise ValueError(
            f"should be '{COLOCATED}', '{AUTO}' or prefill:decode with at least one of each, such as '1:3'"
        )
    return f"{int(match[1])}:{int(match[2])}"


Count = Annotated[int, Field(gt=0), BeforeValidator(_no_bool)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_no_bool)]
Size = Annotated[int, Field(gt=0), BeforeValidator(_size)]
SizeOrNothing = Annotated[int, Field(ge=0), BeforeValidator(_size)]
Text = Annotated[str, Field(min_length=1)]
Place = Annotated[Text, BeforeValidator(lambda value: str(value) if isinstance(value, PurePath) else value)]
AutoCount = Annotated[Count | None, BeforeValidator(_auto)]  # None is `auto`


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, value: Any) -> Any:
        if value is None:  # a heading with every line under it commented out
            return {}
        if not isinstance(value, Mapping):
            return value
        keys = [_fold(key) for key in value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"gives '{twice[0]}' twice")
        return dict(zip(keys, value.values(), strict=True))


class WorkerRange(Section):
    min: Count = 1
    max: Count

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"has min {self.min}, which is more than max {self.max}")
        return self


def _workers(value: Any) -> Any:
    """Picks the form first, so that a mistake is explained once and not for each."""
    form: Any = WorkerRange if isinstance(value, Mapping | WorkerRange) else AutoCount
    return TypeAdapter(form).validate_python(value)


class Slo(Section):
    ttft_ms: Amount = 3000
    gap_ms: Amount = 100


class Speculation(Section):
    draft: Place | None = None  # NGRAM, or a model
    tokens: Annotated[Count, Field(le=32)] = 8

    @property
    def draft_model(self) -> str | None:
        return None if _fold(self.draft) == NGRAM else self.draft


class Kv(Section):
    block_size: AutoCount = None
    memory: Annotated[Size | None, BeforeValidator(_auto)] = None
    gpu_memory_utilization: Annotated[Amount, Field(le=1)] = 0.9
    dtype: Annotated[Literal["auto", "fp8", "int8", "int4", "int2"], BeforeValidator(_fold)] = "auto"
    host_memory: SizeOrNothing = 0
    disk_path: Place | None = None
    disk_size: SizeOrNothing = 0
    window: Count | None = None
    sink_tokens: Annotated[int, Field(ge=0), BeforeValidator(_no_bool)] = 0

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if bool(self.disk_path) != bool(self.disk_size):
            raise ValueError("needs both disk_path and disk_size, or neither")
        if self.sink_tokens and not self.window:
            raise ValueError("has sink_tokens, which mean nothing without a window")
        return self


class Server(Section):
    host: Text = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), BeforeValidator(_no_bool)] = 8000  # 0 takes any free port
    api_key: Text | None = Field(default=None, repr=False)
    admin_key: Text | None = Field(default=None, repr=False)
    allow_keyless: bool = False  # permits listening beyond loopback without `api_key`


class Limits(Section):
    body_size: Size = 16 << 20
    json_depth: Count = 64
    n: Count = 128  # choices in one request: prompts times `n`
    stop_strings: Count = 16
    stop_string_length: Count = 256
    queue_requests: Count = 1024
    queue_tokens: Count = 2_000_000


class Timeouts(Section):
    start_s: Amount = 60  # for nodes to appear; downloads and loading do not count
    silence_s: Amount = 5  # a worker that says nothing for this long is replaced
    step_s: Amount = 120  # and so is one whose step takes this long
    transfer_s: Amount = 30
    drain_s: Amount = 30
    idle_s: Amount = 300  # for which a worker has to be spare before it is removed


class Config(Section):
    model: Place
    revision: Text | None = None
    served_model_name: Text | None = None
    workers: Annotated[int | WorkerRange | None, BeforeValidator(_workers)] = None
    ratio: Annotated[str | None, BeforeValidator(_ratio)] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(_fold)] = "auto"
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_fold)] = "auto"
    attention: Annotated[Literal["auto", "flash-attn", "flash-attn-4", "triton"], BeforeValidator(_fold)] = "auto"
    tensor_parallel: Count = 1
    max_model_len: AutoCount = None
    max_batch: AutoCount = None
    chunk_tokens: AutoCount = None
    local_prefill: Annotated[Literal["auto", "never"], BeforeValidator(_fold)] = "auto"
    slo: Slo = Slo()
    speculation: Speculation = Speculation()
    kv: Kv = Kv()
    server: Server = Server()
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    state_dir: Place | None = None

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise ConfigError("; ".join(_explain(problem) for problem in error.errors())) from None

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """This config with live changes. Any other key may be given too, but only with the value that it has."""
        given = self.parse({"model": self.model} | {_fold(key): value for key, value in changes.items()})
        old, new = _flatten(self.model_dump()), _flatten(given.model_dump(exclude_unset=True))
        if fixed := [key for key in new if key.partition(".")[0] not in LIVE_KEYS and new[key] != old[key]]:
            raise ConfigError(f"changing {', '.join(fixed)} needs a restart; only {', '.join(LIVE_KEYS)} change live")
        slo = self.slo.model_copy(update=given.slo.model_dump(exclude_unset=True))
        ratio = given.ratio if "ratio" in new else self.ratio
        return self.model_copy(update={"workers": given.workers or self.workers, "ratio": ratio, "slo": slo})

    @property
    def written_workers(self) -> int | None:
        """How many start: `workers`, its `min`, or the counts of a written ratio. None leaves it to the hardware."""
        if self.workers is None and self.ratio is not None and self.ratio not in (COLOCATED, AUTO):
            return sum(map(int, self.ratio.split(":")))
        return self.workers.min if isinstance(self.workers, WorkerRange) else self.workers

    @property
    def most_workers(self) -> int | None:
        return self.workers.max if isinstance(self.workers, WorkerRange) else self.written_workers


def num_prefill_workers(ratio: str | None, num_workers: int) -> int:
    """How many of the workers only prefill: the ratio, rounded to keep one of each role. 0 means colocated."""
    if ratio == COLOCATED or num_workers < 2:
        return 0
    prefill, decode = map(int, ratio.split(":")) if ratio and ratio != AUTO else (1, 1)
    return min(max(1, math.floor(num_workers * prefill / (prefill + decode) + 0.5)), num_workers - 1)


def _flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    groups = {name: value if isinstance(value, dict) else {"": value} for name, value in settings.items()}
    return {f"{name}.{key}".rstrip("."): value for name, group in groups.items() for key, value in group.items()}


def _keys(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key with its type."""
    keys: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field.annotation
        for kind in get_args(field.annotation) or [field.annotation]:
            if isinstance(kind, type) and issubclass(kind, Section):
                keys |= _keys(kind, f"{prefix}{name}.")
    return keys


def _nearest(word: str, choices: list[str]) -> str:
    return difflib.get_close_matches(word, choices, n=1, cutoff=0)[0]


def _explain(problem: ErrorDetails) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        misplaced = [known for known in _keys() if known.rpartition(".")[2] == problem["loc"][-1]]
        return f"unknown key '{key}': did you mean '{_nearest(key, misplaced or list(_keys()))}'?"
    if problem["type"] == "missing":
        return f"'{key}' is required"
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "model_type":
        reason = "should be a group of keys"
    if problem["type"] == "literal_error":
        reason += f": did you mean '{_nearest(str(problem['input']), list(get_args(_keys()[key])))}'?"
    if key == "server" or key.endswith("_key") or isinstance(problem["input"], Mapping):
        return f"'{key or 'the config'}' {reason}"  # the value may be a secret
    return f"'{key}' is {problem['input']!r}, but {reason}"
