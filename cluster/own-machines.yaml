# Machines that you reach by ssh. Fill in the addresses, the user and the key; then, from the
# repository's root:
#   ray up cluster/own-machines.yaml
#   ray submit cluster/own-machines.yaml orchestrator/run.py -- KEY=VALUE ...
# Each needs rsync, curl and, for its GPUs, NVIDIA's driver 580 or later. See docs/cluster.md.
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

# Not the whole clone: Ray would read all of .venv and runs, and fail on any dangling link there.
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
head_setup_commands: []
worker_setup_commands: []

# An LD_LIBRARY_PATH that leads to a CUDA toolkit would put its libraries before PyTorch's own.
head_start_ray_commands:
  - ray stop  # ends every Ray of this user on the machine
  # The defaults of every command on this cluster. gpu_gib is the memory of your smallest card;
  # without GPUs, put `gpus_per_trial: 0` in its place.
  - "echo '{experiment: papers, gpu_gib: 22, wait_seconds: 1800}' > ~/metatrail-cluster.yaml"
  # The newer autoscaler never starts the workers of a local provider.
  - >-
    unset LD_LIBRARY_PATH; RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL=nowhere
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - unset LD_LIBRARY_PATH; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
