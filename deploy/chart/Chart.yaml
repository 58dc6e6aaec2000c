apiVersion: v2
name: probe
description: Explains why pods time out reaching IMDS, the Kubernetes API or cluster DNS
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
