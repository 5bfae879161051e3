"""Serve a language model on a Ray cluster split into prefill and decode workers."""
