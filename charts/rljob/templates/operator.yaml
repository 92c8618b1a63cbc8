apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rljob.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
data:
  values.yaml: |
    {{- include "rljob.settings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "rljob.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  # Jobs train on while it is away, and all that it knows is in their status.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rljob.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include "rljob.settings" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ include "rljob.name" . }}
      {{- include "rljob.podSettings" . | nindent 6 }}
      containers:
        - name: operator
          command: [rljob-operator, run, --values=/etc/rljob/values.yaml, --port=8080]
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          # Fails when a pass hangs, when jobs wait and no pass starts, or when the jobs cannot be listed.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          {{- include "rljob.containerSettings" . | nindent 10 }}
