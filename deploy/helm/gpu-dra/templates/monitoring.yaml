{{- $labels := include "gpu-dra.labels" . }}
{{- if include "gpu-dra.isOn" .Values.metrics.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpu-dra.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpu-dra.labelsWith" (list $labels .Values.metrics.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpu-dra.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # So that namespace and pod stay the tenant's in gpu_dra_holding_info. No other metric has a target's label.
      honorLabels: true
      {{- with .Values.metrics.podMonitor.interval }}
      interval: {{ include "gpu-dra.string" . }}{{ if regexMatch "[0-9]$" (toString .) }}s{{ end }}
      {{- end }}
      # The alerts and the dashboard rest on these two labels.
      relabelings:
        - {action: replace, targetLabel: job, replacement: gpu-dra}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- if include "gpu-dra.isOn" .Values.controller.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpu-dra.controller.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpu-dra.labelsWith" (list (include "gpu-dra.controller.labels" .) .Values.metrics.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpu-dra.controller.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: gpu-dra-controller}
{{- end }}
{{- end }}
{{- if include "gpu-dra.isOn" .Values.metrics.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpu-dra.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpu-dra.labelsWith" (list $labels .Values.metrics.prometheusRule.labels) | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpu-dra.name" . }}-usage
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpu-dra.labelsWith" (list $labels .Values.metrics.prometheusRule.labels) | nindent 4 }}
spec: {{- .Files.Get "files/usage.yaml" | trim | nindent 2 }}
{{- end }}
{{- if include "gpu-dra.isOn" .Values.metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpu-dra.name" . }}-dashboard
  namespace: {{ .Values.metrics.dashboard.namespace | default .Release.Namespace | quote }}
  labels: {{- include "gpu-dra.labelsWith" (list $labels .Values.metrics.dashboard.labels) | nindent 4 }}
data:
  gpu-dra.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
