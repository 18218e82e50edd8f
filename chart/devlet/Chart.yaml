apiVersion: v2
name: devlet
description: Make any hardware schedulable on Kubernetes, through device plugins and DRA alike
type: application
version: 0.1.0
appVersion: 0.1.0
