# Two pods that each have a quarter of a card's compute and 1Gi of its memory, through one MPS daemon.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mps-quarter
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: nvidia-gpu-mps
            capacity:
              requests:
                sharePercent: "25"
                gpu.deckhouse.io/memory: 1Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mps-quarter
spec:
  replicas: 2
  selector:
    matchLabels:
      example: mps-quarter
  template:
    metadata:
      labels:
        example: mps-quarter
    spec:
      terminationGracePeriodSeconds: 1
      resourceClaims:
        - name: gpu
          resourceClaimTemplateName: mps-quarter
      containers:
        - name: app
          image: ubuntu:24.04
          command: [sh, -c, "cat /var/run/gpu-dra/gpu.gpu.json && exec sleep 86400"]
          resources:
            claims:
              - name: gpu
