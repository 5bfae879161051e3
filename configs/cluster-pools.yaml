# What `ray up` serves with ray-aws-pools.yaml. docs/pools.md explains it.
model: Qwen/Qwen3-1.7B
prefill: {workers: {min: 1, max: 4}, accelerator: L4}
decode: {workers: {min: 1, max: 2}, accelerator: L40S}
timeouts:
  start_s: 1800   # for the other nodes to boot and install
