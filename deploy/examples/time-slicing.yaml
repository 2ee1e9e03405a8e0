# Two pods that take turns on a card, in long time slices.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: time-sliced
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: nvidia-gpu-ts
            capacity:
              requests:
                sharePercent: "50"
      config:
        - opaque:
            driver: gpu.deckhouse.io
            parameters:
              apiVersion: resource.gpu.deckhouse.io/v1alpha1
              kind: GpuConfig
              sharing:
                strategy: TimeSlicing
                timeSlicingConfig:
                  interval: Long
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: time-sliced
spec:
  replicas: 2
  selector:
    matchLabels:
      example: time-sliced
  template:
    metadata:
      labels:
        example: time-sliced
    spec:
      terminationGracePeriodSeconds: 1
      resourceClaims:
        - name: gpu
          resourceClaimTemplateName: time-sliced
      containers:
        - name: app
          image: ubuntu:24.04
          command: [sh, -c, "cat /var/run/gpu-dra/gpu.gpu.json && exec sleep 86400"]
          resources:
            claims:
              - name: gpu
