image:
  # No image is published: build deploy/Dockerfile and name yours here.
  repository: localhost/gpu-dra
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Paths on the node.
host:
  kubeletRoot: /var/lib/kubelet
  # A directory in which the container runtime looks for CDI specs.
  cdiDir: /var/run/cdi
  # The root of the NVIDIA driver's files: /run/nvidia/driver under the GPU Operator's driver container.
  driverRoot: /
  sysRoot: /sys
  procRoot: /proc

dra:
  # The kinds of offer to publish: all, or some of card and mig, as a list or separated by commas.
  offers: all
  # Publish each card's MIG layout as it is, and never change it.
  pinLayout: false
  # Seconds between readings of each card.
  pollInterval: 2
  # Seconds before an idle device whose claim has vanished is released.
  releaseGrace: 120
  # NVIDIA's CDI hook, as a path in the plugin's image.
  cdiHook: /usr/bin/nvidia-cdi-hook

metrics:
  # Serves /metrics and the probes, on the pod's address.
  port: 8080

logLevel: info

resources:
  requests:
    cpu: 50m
    memory: 128Mi

nodeSelector: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
# Pods with claims can neither start nor finish terminating without the plugin.
priorityClassName: system-node-critical
