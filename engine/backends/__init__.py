"""The kernels that the decoder calls. `base.py` has the interface."""
