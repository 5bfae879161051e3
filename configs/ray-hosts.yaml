# kvbaton on machines that you can ssh to. Fill in the four marked lines, then, from the root of the checkout:
#
#     ray up configs/ray-hosts.yaml
#
# docs/deploy.md has the rest. cluster.yaml says what is served.
cluster_name: kvbaton

provider:
  type: local
  head_ip: 10.0.0.1                   # fill in
  worker_ips: [10.0.0.2, 10.0.0.3]    # fill in; may be empty

auth:
  ssh_user: ubuntu                    # fill in
  ssh_private_key: ~/.ssh/kvbaton     # fill in; Ray copies this key to the head, to reach the others with

auth_mode: token

file_mounts:
  ~/.kvbaton/source: .
  ~/.kvbaton/configs: configs
  ~/.kvbaton/secrets.env: ~/.config/kvbaton/secrets.env
rsync_exclude: [.git, .venv, .env]
rsync_filter: [.gitignore]

head_setup_commands:
  - bash ~/.kvbaton/configs/node.sh pack
  - bash ~/.kvbaton/configs/node.sh install
  - bash ~/.kvbaton/configs/node.sh link
worker_setup_commands:
  - bash ~/.kvbaton/configs/node.sh install

head_start_ray_commands:
  - ~/.kvbaton/venv/bin/kvbaton stop
  - bash ~/.kvbaton/configs/node.sh ray stop --force
  # Ray's second autoscaler does not find the head in a list of hosts, and so never starts the others.
  # RAY_CLOUD_INSTANCE_ID is head_ip: hosts that have several networks all use the one that it is on.
  - >-
    RAY_enable_autoscaler_v2=0 bash ~/.kvbaton/configs/node.sh ray start --head --port=6379
    --node-ip-address=$RAY_CLOUD_INSTANCE_ID --autoscaling-config=~/ray_bootstrap_config.yaml
    --include-dashboard=false --disable-usage-stats
  - RAY_enable_autoscaler_v2=0 bash ~/.kvbaton/configs/node.sh serve cluster.yaml
worker_start_ray_commands:
  - bash ~/.kvbaton/configs/node.sh ray stop --force
  - bash ~/.kvbaton/configs/node.sh ray start --address=$RAY_HEAD_IP:6379
