apiVersion: v2
name: space-kernels
description: The daemon that runs Jupyter kernels in microVMs, on each node that has KVM
type: application
version: 0.1.0
appVersion: 0.1.0
