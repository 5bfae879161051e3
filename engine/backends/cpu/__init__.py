"""The native CPU backend: `backend.py` records the decoder's calls, and the C++ in `native/` replays them."""
