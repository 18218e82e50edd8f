# The agent's image. Required.
image: ""

# The text of devlet's config file: --set-file config=devlet.yaml. Required.
# It is one string because, as values, Helm would turn the USB ID 0403 into 259.
config: ""

# The text of each file that the config names as FILE.py:Class, by its name: --set-file 'files.dice\.py=dice.py'.
files: {}

# What the chart cannot know of a driver that is not built in, as it cannot run the driver's manifests().
# All but `type` is optional; `name` is required under DRA if the config gives none.
#
# - type: fpga.py:Fpga              # as in the config
#   name: fpga.example.com
#   apis: [device-plugin, dra]
#   resources: [board]              # its fixed_resources; with none, its one DeviceClass is named after it
#   mounts:                         # the default is /dev and /sys, read-only
#     - {hostPath: /dev, readOnly: true}
#     - {hostPath: /opt/fpga, containerPath: /opt/fpga}
#   rules: []                       # for the agent's ClusterRole
#   objects: []                     # deployed as they are
#   capabilities: []
#   privileged: false
#   hostNetwork: false
#   hostPID: false
#   labelsNode: false
#   disks: false
#   requiresAllowedNamespaces: false
#   attaches: false                 # whether it has an attach or detach hook
driverNeeds: []

# Add what the agent needs to check a disk, where the config does not show one. See docs/disks.md.
disks: false

# device-plugin, dra or both, over the config's.
api: ""

# k3s, k0s, microk8s, talos or openshift.
preset: ""
# Host folders, over the preset's.
kubeletDir: ""
devicePluginDir: ""
cdiDir: ""

# For the agent's pods, and the controller and daemons of compute-domain.
imagePullSecrets: []

# For the agent's pods.
nodeSelector:
  kubernetes.io/os: linux
priorityClassName: system-node-critical
resources:
  requests:
    cpu: 10m
    memory: 96Mi
