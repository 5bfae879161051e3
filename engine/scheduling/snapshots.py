"""Where a prompt's recurrent state is cached. Snapshots are few: each is as large as thousands of tokens' KV."""

from collections.abc import Collection

from .sequence import Sequence


def snapshot_positions(sequence: Sequence, turn_end_ids: Collection[int], num_seen: int, block_size: int) -> list[int]:
    """Where other prompts are likely to part from this one. `num_seen` of its tokens are in the cache, but for a state.

    - After the first message, which is the system prompt if there is one.
    - After the last whole message. The next turn goes on from there, as a template may rewrite the answer that follows.
    - Where this prompt has just parted from an earlier one.

    Each is moved back to the end of a block. Forks also need the state before their last token, which they all run.
    """
    last = len(sequence.tokens) - 1
    turn_ends = [position + 1 for position, token in enumerate(sequence.tokens) if token in turn_end_ids] or [last]
    ends = (turn_ends[0], turn_ends[-1], num_seen)
    positions = {min(end, last) // block_size * block_size for end in ends}
    if sequence.request.forks:
        positions |= {last // block_size * block_size, last}
    return sorted(positions)
