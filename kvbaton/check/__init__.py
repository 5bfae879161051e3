"""`kvbaton check`: this machine's kernels, links and rates, with no download and no Ray."""
