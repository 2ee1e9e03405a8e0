apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "gpu-dra.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "gpu-dra.name" . }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
# RBAC cannot say "on its own node"; admission-policy.yaml does.
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch, update]
  # Newer API servers also ask whose devices a status is about, and on which node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [gpu.deckhouse.io]
    verbs: ["associated-node:patch", "associated-node:update"]
  - apiGroups: [gpu.deckhouse.io]
    resources: [physicalgpus]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [gpu.deckhouse.io]
    resources: [gpugrants]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "gpu-dra.name" . }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "gpu-dra.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpu-dra.name" . }}
    namespace: {{ .Release.Namespace }}
