"""From a config to the Kubernetes objects that run it. A test holds the Helm chart to the same result."""
