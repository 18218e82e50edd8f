# Pretend hardware: devlet run --config examples/mock.yaml
drivers:
  - type: mock
    name: gpu.example.com
    resources:
      gpu:                      # pods ask for gpu.example.com/gpu, or make a claim
        count: 8                # gpu-0 to gpu-7
        attributes:
          model: a100
          serial: "{node}-{index}"
          cores: 6912
          nvlink: true
        capacity:
          memory: 80Gi
        numaNode: 0
