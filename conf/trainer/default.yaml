_target_: lightning.Trainer
devices: 1  # processes per machine, one GPU each; auto for every GPU
num_nodes: 1  # number of machines
strategy: auto  # set by the preset: trainer=default, gpu, mixed, ddp or nodes
precision: 32-true  # or bf16-mixed, which is faster on recent GPUs and CPUs
logger: false
enable_checkpointing: false
enable_progress_bar: false
enable_model_summary: false
