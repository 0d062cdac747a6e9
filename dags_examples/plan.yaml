# trident plan dags_examples/plan.yaml
pools:
  - {name: general, nodes: 6, cpus: 16, memory: 64Gi}
  - {name: l4, nodes: 2, cpus: 24, memory: 96Gi, gpus: 2, gpu_memory: 24Gi}
stages:
  - {name: download, seconds_per_item: 0.4, cpus: 250m, memory: 256Mi}
  - {name: render, seconds_per_item: 0.6, cpus: 1, memory: 3Gi}
  - name: embed
    seconds_per_item: {general: 3.0, l4: 0.08}
    cpus: 2
    memory: 6Gi
    gpus: {l4: 0.5}
    gpu_memory: 10Gi
