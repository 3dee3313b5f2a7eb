# DeepSpeed ZeRO 2: the ranks divide the optimiser's state and the gradients.
distributed_type: DEEPSPEED
deepspeed_config: {zero_stage: 2, deepspeed_multinode_launcher: standard}
# One process, unless --num_processes (over all nodes) is larger. Precision, accumulation and clipping
# come from the run's config.
num_processes: 1
num_machines: 1
rdzv_backend: static
