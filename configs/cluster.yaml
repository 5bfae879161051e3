# What `ray up` serves, with ray-hosts.yaml or ray-aws.yaml. docs/configuration.md lists every key.
model: Qwen/Qwen3-1.7B
workers: auto     # with no ratio: one for each GPU in the cluster, half of them prefill; two if there is no GPU
server:
  host: 127.0.0.1 # reached through ssh. 0.0.0.0 opens it to the network, and needs KVBATON_API_KEY
  port: 8000
timeouts:
  start_s: 1800   # for the other nodes to boot and install, which they begin only once the head is up
