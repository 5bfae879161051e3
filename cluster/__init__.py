"""The router, the worker and the Ray processes that host them. Internal."""
