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
  # The one that holds the Lease acts. Jobs train on while none does, and all that it knows is in their status.
  replicas: {{ .Values.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ gt (int .Values.replicas) 1 | ternary 1 0 }}}
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rljob.labels" . | nindent 8 }}
        rljob.dev/leader-election: "true"
      annotations: {{ merge (dict "checksum/settings" (include "rljob.settings" . | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "rljob.name" . }}
      {{- include "rljob.podSettings" . | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "rljob.selector" . | nindent 14 }}
      containers:
        - name: operator
          command:
            - rljob-operator
            - run
            - --values=/etc/rljob/values.yaml
            - --port=8080
            - --lease={{ .Release.Namespace }}/{{ include "rljob.name" . }}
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
{{- $budget := toString .Values.podDisruptionBudget.enabled }}
{{- /* On the only node, the second pod could never be evicted. A confined release may lack the right to look. */}}
{{- if and (eq $budget "auto") (empty .Values.namespaces) (eq (len (default list (lookup "v1" "Node" "" "").items)) 1) }}
{{- $budget = "false" }}
{{- end }}
{{- if and (ne $budget "false") (gt (int .Values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "rljob.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
{{- end }}
