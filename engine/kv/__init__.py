"""The bookkeeping of KV blocks: their keys, their holders and the prefix cache."""
