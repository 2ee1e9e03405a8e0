# A quarter of a card in one line, from the chart's GPUClass `gpu`. `kubectl logs by-name` shows what it got.
apiVersion: v1
kind: Pod
metadata:
  name: by-name
  labels:
    example: by-name
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: ubuntu:24.04
      command: [sh, -c, "cat /var/run/gpu-dra/*.json && exec sleep 86400"]
      resources:
        limits:
          gpu.deckhouse.io/gpu-mps-percent: 25
