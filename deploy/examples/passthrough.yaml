# One pod with a card on vfio-pci, for a virtual machine. Needs the Helm value vfio.enabled=true.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: passthrough
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: nvidia-gpu-vfio  # the class carries the VfioDeviceConfig
---
apiVersion: v1
kind: Pod
metadata:
  name: passthrough
  labels:
    example: passthrough
spec:
  terminationGracePeriodSeconds: 1
  nodeSelector:
    node.deckhouse.io/gpu-vfio-ready: "true"
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: passthrough
  containers:
    - name: app
      image: ubuntu:24.04
      command: [sh, -c, "ls -l /dev/vfio && exec sleep 86400"]
      resources:
        claims:
          - name: gpu
