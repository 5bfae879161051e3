"""Measuring a deployment: workloads and traces as plain data, a load generator, and what its timings add up to."""
