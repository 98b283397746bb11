image:
  # Required: where you pushed the `daemon` target of deploy/container/Dockerfile.
  repository: ""
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# The memory of all VMs on one node. The pod requests this, and 2 GiB for the daemon.
kernelMemoryGiB: 12
cpuRequest: "1"

# config.toml, written as YAML.
config:
  system:
    hub: http://hub:8081/hub/api
    audit_log: "-"
  snapshots:
    # Required: "s3://bucket/prefix". A user's next server may be on any node.
    store: ""
    key: file:snapshot.key

secrets:
  # Each key of these Secrets becomes a file beside config.toml. One must be snapshot.key.
  files: [space-kernels-key]
  # Each key of these becomes a variable, such as AWS_ACCESS_KEY_ID.
  env: [space-kernels-s3]

# Users' pods need the same selector.
nodeSelector:
  space-kernels/kvm: "true"
# The taints that Zero to JupyterHub's user pods tolerate.
tolerations:
  - { key: hub.jupyter.org/dedicated, operator: Equal, value: user, effect: NoSchedule }
  - { key: hub.jupyter.org_dedicated, operator: Equal, value: user, effect: NoSchedule }

# On the node: images, templates, running VMs' disks, and snapshots that await their upload.
statePath: /var/lib/space-kernels

# The time to suspend and upload all of a node's kernels.
terminationGracePeriodSeconds: 900
# Above users' pods, which are useless on a node without the daemon.
priority: 1000000

monitor:
  port: 9464
  # NetworkPolicy peers that may read /metrics. Empty: any.
  from: []

podAnnotations: {}
