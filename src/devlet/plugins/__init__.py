"""The two kubelet plugins. Each translates between one of the kubelet's protocols and `devlet.core`."""
