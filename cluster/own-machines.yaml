# Machines that you reach by ssh. Fill in the addresses, the user and the key; then, from the
# repository's root:
#   ray up cluster/own-machines.yaml
#   ray submit cluster/own-machines.yaml orchestrator/run.py -- KEY=VALUE ...
# Each needs rsync and the same version of Python, 3.11 or later. docs/cluster.md has the rest.
cluster_name: metatrail-own
upscaling_speed: 10.0
idle_timeout_minutes: 5
auth_mode: token
docker: {}

provider:
  # Ray listens on every interface of these machines, so keep them on a private network.
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]
auth:
  ssh_user: USER
  ssh_private_key: ~/.ssh/metatrail  # a key for this alone: Ray copies it to the head

file_mounts:
  ~/metatrail-project: .  # a folder called metatrail would hide the package
file_mounts_sync_continuously: false  # it restarts Ray on the workers
cluster_synced_files: []
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

initialization_commands: []
setup_commands:
  - test -x ~/metatrail-venv/bin/python || python3 -m venv ~/metatrail-venv
  # `ray submit` runs the first python on the PATH.
  - grep -q metatrail-venv ~/.bashrc || echo 'export PATH="$HOME/metatrail-venv/bin:$PATH"' >> ~/.bashrc
  - python -m pip install --quiet --constraint ~/metatrail-project/constraints.txt --editable ~/metatrail-project 'ray[default]'
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop  # ends every Ray of this user on the machine
  # The defaults of every command on this cluster. Without GPUs, set gpus_per_trial to 0.
  - "echo '{experiment: papers, gpus_per_trial: 0.25}' > ~/metatrail-cluster.yaml"
  # The newer autoscaler never starts the workers of a local provider.
  - >-
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL=nowhere
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
