# What each preset changes. src/devlet/deploy/presets.py says the same.
k3s: {}
k0s: {kubeletDir: /var/lib/k0s/kubelet}
microk8s: {kubeletDir: /var/snap/microk8s/common/var/lib/kubelet}
talos: {cdiDir: /run/cdi}
openshift: {scc: privileged}
