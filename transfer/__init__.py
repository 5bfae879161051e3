"""Moving KV blocks between workers: the protocol and the links that carry it. Internal."""
