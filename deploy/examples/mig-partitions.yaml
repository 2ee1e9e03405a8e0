# Three pods on MIG partitions that are carved for them: one of 3g.40gb and two of 1g.10gb.
# The profiles are those of an 80 GB A100 or H100.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-large
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: nvidia-gpu-mig
            selectors:
              - cel:
                  expression: device.attributes["gpu.deckhouse.io"].partitionProfile == "3g.40gb"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mig-large
spec:
  replicas: 1
  selector:
    matchLabels:
      example: mig-large
  template:
    metadata:
      labels:
        example: mig-large
    spec:
      terminationGracePeriodSeconds: 1
      resourceClaims:
        - name: gpu
          resourceClaimTemplateName: mig-large
      containers:
        - name: app
          image: ubuntu:24.04
          command: [sh, -c, "nvidia-smi -L && exec sleep 86400"]
          resources:
            claims:
              - name: gpu
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-small
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: nvidia-gpu-mig
            selectors:
              - cel:
                  expression: device.attributes["gpu.deckhouse.io"].partitionProfile == "1g.10gb"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mig-small
spec:
  replicas: 2
  selector:
    matchLabels:
      example: mig-small
  template:
    metadata:
      labels:
        example: mig-small
    spec:
      terminationGracePeriodSeconds: 1
      resourceClaims:
        - name: gpu
          resourceClaimTemplateName: mig-small
      containers:
        - name: app
          image: ubuntu:24.04
          command: [sh, -c, "nvidia-smi -L && exec sleep 86400"]
          resources:
            claims:
              - name: gpu
