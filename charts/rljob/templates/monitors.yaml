{{- if include "rljob.monitored" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "rljob.name" . }}-drivers
  {{- include "rljob.monitoringMetadata" . | nindent 2 }}
spec:
  namespaceSelector: {{ empty .Values.namespaces | ternary (dict "any" true) (dict "matchNames" .Values.namespaces) | toJson }}
  selector:
    matchLabels: {rljob.dev/role: driver}
  podMetricsEndpoints:
    - port: driver
      interval: {{ .Values.monitoring.interval | quote }}
      # A series is named after the job and not the pod, so that it goes on from one attempt to the next.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_rljob_dev_job], targetLabel: rljob}
        - {action: replace, sourceLabels: [rljob], targetLabel: instance}
        - {action: labeldrop, regex: pod|container}
      # Kubernetes says whose a pod is. The driver runs users' code, so its own word for that is dropped.
      metricRelabelings:
        - {action: labeldrop, regex: exported_(namespace|rljob)}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "rljob.name" . }}
  {{- include "rljob.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.monitoring.interval | quote }}
      # A job's series keep the job's namespace, in place of the operator's.
      honorLabels: true
      # And they are named after the job and not the pod, so that they go on from one leader to the next.
      metricRelabelings:
        - {action: replace, sourceLabels: [rljob], regex: (.+), targetLabel: instance}
        - {action: replace, sourceLabels: [rljob], regex: .+, targetLabel: pod, replacement: ""}
{{- end }}
