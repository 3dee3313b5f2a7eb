# DDP: every rank holds the optimiser's whole state. Without GPUs, it runs on the CPU.
distributed_type: MULTI_GPU
# One process, unless --num_processes (over all nodes) is larger. Precision, accumulation and clipping
# come from the run's config.
num_processes: 1
num_machines: 1
rdzv_backend: static
