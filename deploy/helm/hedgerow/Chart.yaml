apiVersion: v2
name: hedgerow
description: A Byzantine-robust federated learning server, and optionally its clients
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.26.0-0"
