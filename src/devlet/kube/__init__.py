"""The Kubernetes API: requests, watches and resource.k8s.io versions."""
