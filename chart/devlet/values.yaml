# The chart installs the objects that devlet makes from your config. Write them first, with the devlet of this version:
#
#   devlet manifests --helm-values --config devlet.yaml --name RELEASE --namespace NAMESPACE > devlet-values.yaml
#
# That file sets `generated`. Do not edit it: run the command again whenever the config or a driver changes.
generated: {}

# The agent's image. Required.
image: ""

# For the agent's pods, and for each pod of a driver that runs the same image.
imagePullSecrets: []

# The rest are for the agent's pods only.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
priorityClassName: system-node-critical
podLabels: {}
podAnnotations: {}
resources:
  requests:
    cpu: 10m
    memory: 96Mi
