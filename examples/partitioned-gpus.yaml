# Eight pretend GPUs, each of which can be had whole, in halves or in quarters:
#   devlet run --config examples/partitioned-gpus.yaml
#   devlet mock fail gpu.example.com gpu-0
drivers:
  - type: mock
    name: gpu.example.com
    resources:
      gpu:
        count: 8                # gpu-0 to gpu-7
        attributes:
          model: a100
          serial: "{node}-{index}"
        capacity:
          memory: 80Gi
        numaNode: [0, 1]        # four GPUs on each
        partitions:
          half: 2               # the resource gpu-half: gpu-0-half-0 and so on, with 40Gi each
          quarter: 4            # the resource gpu-quarter, with 20Gi each
