"""The backend for NVIDIA GPUs. Only `kernels`, `paged` and `backend` need Triton to be imported."""
