# Nodes with 8 x H200. For your site, write a file that says `extends: h200` and what differs.
partition: null  # null: the site's default
account: null
gpus_per_node: 8
cpus_per_gpu: 12
memory_gb_per_cpu: 10
offline: false  # true if the compute nodes have no internet
setup: []  # shell lines, such as "module load cuda"
container: []  # words before python, such as [apptainer, exec, --nv, /images/flowlm.sif]
env:
  NCCL_DEBUG: WARN
  # NCCL_SOCKET_IFNAME: ib0
  # GLOO_SOCKET_IFNAME: ib0

prepare: {hours: 8, cpus: 32}
cache: {hours: 4, tasks: 8, gpus: 1}
train: {hours: 24, nodes: 1}
eval: {hours: 4, tasks: 8, gpus: 1}
