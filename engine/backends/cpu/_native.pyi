from typing_extensions import Buffer

def paths() -> dict[str, int]: ...
def share_cores(file: int, num_cores: int, /) -> object: ...
def core_time(cores: object, /) -> float: ...
def core_part(cores: object, /) -> float: ...
def hold_cores(cores: object, seconds: float, /) -> None: ...
def create(path: str, num_threads: int, cores: object = ..., /) -> object: ...
def add_rope(engine: object, frequencies: Buffer, scale: float, /) -> int: ...
def attach(
    engine: object,
    address: int,
    num_blocks: int,
    block_bytes: int,
    block_size: int,
    bits: int = 0,
    floating: bool = False,
    hadamard_size: int = 0,
    num_tries: int = 0,
    ratio: float = 0,
    /,
) -> None: ...
def attach_overflow(
    engine: object,
    address: int,
    num_blocks: int,
    file: int,
    token_stride: int = 0,
    head_stride: int = 0,
    value_stride: int = 0,
    /,
) -> None: ...
def prepare(
    engine: object,
    token_ids: Buffer,
    positions: Buffer,
    row_starts: Buffer,
    tables: Buffer,
    outputs: Buffer,
    states: Buffer,
    adapters: Buffer,
    num_groups: int,
    sparse: Buffer = b"",
    unsketched: Buffer = b"",
    /,
) -> None: ...
def run(engine: object, ops: Buffer, num_rows: int, /) -> None: ...
