"""Decode scheduling: admission, continuous batching and preemption. Internal."""
