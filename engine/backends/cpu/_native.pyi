from typing_extensions import Buffer

def paths() -> dict[str, int]: ...
def create(
    path: str,
    num_threads: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    block_size: int,
    vocab_size: int,
    norm_eps: float,
    rope_scale: float,
    rope_frequencies: Buffer,
    /,
) -> object: ...
def attach(
    engine: object,
    address: int,
    num_blocks: int,
    block_bytes: int,
    bits: int = 0,
    floating: bool = False,
    hadamard_size: int = 0,
    num_tries: int = 0,
    ratio: float = 0,
    /,
) -> None: ...
def prepare(
    engine: object, token_ids: Buffer, positions: Buffer, row_starts: Buffer, tables: Buffer, outputs: Buffer, /
) -> None: ...
def run(engine: object, ops: Buffer, num_rows: int, /) -> None: ...
