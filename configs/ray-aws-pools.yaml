# kvbaton on AWS with a pool for each role: L4s prefill and L40Ss decode, and Ray adds nodes of either kind as its pool
# grows. It is used as ray-aws.yaml is. cluster-pools.yaml says what is served.
cluster_name: kvbaton
max_workers: 6
idle_timeout_minutes: 1               # kvbaton has already waited timeouts.idle_s before it empties a node

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a       # one zone: KV that crosses zones is slower, and is charged for
  cache_stopped_nodes: false          # `ray down` deletes the nodes and their disks

auth:
  ssh_user: ubuntu

auth_mode: token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}               # so no worker is placed here
    node_config: &machine
      InstanceType: m7i.xlarge
      ImageId: ami-00000000000000000  # fill in: Ubuntu 24.04 with NVIDIA's driver; docs/deploy.md finds one
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  prefill:
    min_workers: 1
    max_workers: 4
    resources: {"accelerator_type:L4": 1}
    node_config:
      <<: *machine
      InstanceType: g6.2xlarge
  decode:
    min_workers: 1
    max_workers: 2
    resources: {"accelerator_type:L40S": 1}
    node_config:
      <<: *machine
      InstanceType: g6e.2xlarge

file_mounts:
  ~/.kvbaton/source: .
  ~/.kvbaton/configs: configs
  ~/.kvbaton/secrets.env: ~/.config/kvbaton/secrets.env
rsync_exclude: [.git, .venv, .env]
rsync_filter: [.gitignore]

setup_commands:
  # A new node's own updates hold apt's locks for a while.
  - for try in $(seq 60); do sudo apt-get update -q && break; sleep 5; done
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -qy g++ python3-dev python3-venv
head_setup_commands:
  - bash ~/.kvbaton/configs/node.sh pack
  - bash ~/.kvbaton/configs/node.sh install boto3
  - bash ~/.kvbaton/configs/node.sh link
worker_setup_commands:
  - bash ~/.kvbaton/configs/node.sh install

head_start_ray_commands:
  - ~/.kvbaton/venv/bin/kvbaton stop
  - bash ~/.kvbaton/configs/node.sh ray stop --force
  - >-
    bash ~/.kvbaton/configs/node.sh ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml --include-dashboard=false --disable-usage-stats
  - bash ~/.kvbaton/configs/node.sh serve cluster-pools.yaml
worker_start_ray_commands:
  - bash ~/.kvbaton/configs/node.sh ray stop --force
  - bash ~/.kvbaton/configs/node.sh ray start --address=$RAY_HEAD_IP:6379
