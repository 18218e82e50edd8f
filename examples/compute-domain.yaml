# A private fabric for each multi-node job: devlet manifests --config examples/compute-domain.yaml --image IMAGE
drivers:
  - type: compute-domain
    name: domain.example.com  # also the API group of ComputeDomain
    fabric: tcp               # needs no special hardware
    podsPerNode: 8
