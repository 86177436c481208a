# One rank of a training that srun or torchrun has started. The counts come from the environment.
defaults:
  - default
  - _self_

devices: ${oc.decode:${oc.env:LOCAL_WORLD_SIZE,${oc.env:SLURM_NTASKS_PER_NODE,auto}}}
num_nodes: ${oc.decode:${oc.env:GROUP_WORLD_SIZE,${oc.env:SLURM_NNODES,1}}}
strategy: ddp
