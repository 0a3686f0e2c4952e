# An AWS cluster: a CPU head, and GPU workers that scale to zero. From the repository's root:
#   ray up cluster/gpu.yaml
#   ray submit cluster/gpu.yaml orchestrator/run.py -- KEY=VALUE ...
# docs/cluster.md has the quota and the cost. This file is tested against moto, and has never met AWS.
cluster_name: metatrail
max_workers: 4
upscaling_speed: 10.0
idle_timeout_minutes: 5
auth_mode: token
docker: {}

provider:
  # Ray's security group admits ssh from outside, and all else only between the nodes.
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: true  # `ray down` keeps the head's disk, and so the results
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      # Amazon's Ubuntu with NVIDIA's driver 595 or later. PyTorch's CUDA 13 needs 580.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 250, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    labels: {rented-for: gpu}  # which a sweep on CPUs avoids
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      # InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 120, VolumeType: gp3}}

# Not the whole clone: Ray would read all of .venv and runs, and fail on any dangling link there.
# Its warnings about the three plain files concern only Docker.
file_mounts:
  ~/metatrail-project/algorithms: algorithms
  ~/metatrail-project/cluster: cluster
  ~/metatrail-project/configs: configs
  ~/metatrail-project/datasets: datasets
  ~/metatrail-project/orchestrator: orchestrator
  ~/metatrail-project/constraints.txt: constraints.txt
  ~/metatrail-project/pyproject.toml: pyproject.toml
  ~/metatrail-project/README.md: README.md
file_mounts_sync_continuously: false  # it restarts Ray on the workers
cluster_synced_files: []
rsync_exclude: [__pycache__]
rsync_filter: []

initialization_commands: []
setup_commands:
  - bash ~/metatrail-project/cluster/install.sh
  # `ray submit` runs the first python on the PATH.
  - grep -q metatrail-venv ~/.bashrc || echo 'export PATH="$HOME/metatrail-venv/bin:$PATH"' >> ~/.bashrc
head_setup_commands:
  - &prepare python ~/metatrail-project/cluster/prepare_autoscaler.py
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # The defaults of every command on this cluster. A new worker has to boot and install 3 GB.
  - "echo '{experiment: papers, gpu_gib: 22, wait_seconds: 1800}' > ~/metatrail-cluster.yaml"
  - *prepare  # `ray up --no-restart` skips these commands, and `--restart-only` those above
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=nowhere
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/metatrail-autoscaler.yaml
worker_start_ray_commands:
  - ray stop
  # The image's LD_LIBRARY_PATH would put its cuDNN before PyTorch's own.
  - >-
    ulimit -n 65536; unset LD_LIBRARY_PATH;
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
