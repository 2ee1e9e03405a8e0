# One pod with a card to itself. `kubectl logs whole-card` shows which.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole-card
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: nvidia-gpu
---
apiVersion: v1
kind: Pod
metadata:
  name: whole-card
  labels:
    example: whole-card
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: whole-card
  containers:
    - name: app
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L && exec sleep 86400"]
      resources:
        claims:
          - name: gpu
