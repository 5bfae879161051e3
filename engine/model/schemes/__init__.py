"""Quantized checkpoints: `config` reads what config.json says of them, and `layouts` says how to read their tensors."""
