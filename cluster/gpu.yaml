# An AWS cluster: a CPU head, and GPU workers that scale to zero. From the repository's root:
#   ray up cluster/gpu.yaml
#   ray submit cluster/gpu.yaml orchestrator/run.py -- KEY=VALUE ...
# docs/cluster.md has the rest. No launch on AWS has been tried with this file.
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
  cache_stopped_nodes: true  # `ray down` keeps the disks, and so the results
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      # Amazon's Ubuntu with NVIDIA's driver. Ray's default image is too old for PyTorch.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 250, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 120, VolumeType: gp3}}

file_mounts:
  ~/metatrail-project: .  # a folder called metatrail would hide the package
file_mounts_sync_continuously: false  # it restarts Ray on the workers
cluster_synced_files: []
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

initialization_commands: []
setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update -qq
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq python3.12-venv tmux
  - test -x ~/metatrail-venv/bin/python || python3.12 -m venv ~/metatrail-venv
  - grep -q metatrail-venv ~/.bashrc || echo 'export PATH="$HOME/metatrail-venv/bin:$PATH"' >> ~/.bashrc
  - python -m pip install --quiet --constraint ~/metatrail-project/constraints.txt --editable ~/metatrail-project 'ray[default]' boto3
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # The defaults of every command on this cluster.
  - "echo '{experiment: papers, gpus_per_trial: 0.25}' > ~/metatrail-cluster.yaml"
  # Workers get the head's own image, since the head's role may not look up the latest one.
  - image=$(ec2metadata --ami-id) && sed -i "s|resolve[:]ssm[:][a-z0-9/._-]*|$image|g" ~/ray_bootstrap_config.yaml
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=nowhere
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
