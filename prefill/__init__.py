"""Prefill scheduling: admission, order and chunks. Internal."""
