# A GPU and a NIC on the same PCIe root. The classes are those that `devlet manifests` prints for a `gpu` entry named
# gpu.example.com with no rules, and for examples/network.yaml.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-and-nic
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.gpu.example.com}
        - name: nic
          exactly: {deviceClassName: fast.net.example.com}
      constraints:
        - requests: [gpu, nic]
          matchAttribute: resource.kubernetes.io/pcieRoot
