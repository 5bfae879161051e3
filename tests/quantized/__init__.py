"""Tiny quantized checkpoints that other libraries write, each with a twin that holds what the library dequantizes.

`cases.py` lists them. The other modules import the libraries, and auto-round patches transformers as it is imported.
So tests run them only in a process of their own: `python -m tests.quantized FOLDER`.
"""
