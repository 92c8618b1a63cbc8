{{- /* `helm test` starts a pod that submits files/hello.yaml, in a namespace that the operator serves, and waits for it. */}}
{{- $tests := .Values.tests | default dict }}
{{- $namespace := $tests.namespace | default (first (.Values.namespaces | default (list .Release.Namespace))) }}
{{- $name := printf "%s-test" (include "rljob.name" . | trimSuffix "-operator") }}
{{- /* Only the pod is a hook, since `helm test --logs` takes every hook for a pod. */}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}.{{ .Release.Namespace }}
  namespace: {{ quote $namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
rules:
  - {apiGroups: [rljob.dev], resources: [rljobs], verbs: [get, create, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}.{{ .Release.Namespace }}
  namespace: {{ quote $namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}.{{ .Release.Namespace }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  # Not the operator's labels, by which its Service and each job's NetworkPolicy choose pods.
  labels:
    app.kubernetes.io/name: rljob-test
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  {{- include "rljob.podSettings" . | nindent 2 }}
  containers:
    - name: test
      command: [python, -m, rljob_operator.chart_test]
      args:
        - {{ quote $namespace }}
        - {{ .Files.Get "files/hello.yaml" | toJson }}
        - {{ $tests.spec | default dict | toJson | replace "$" "$$" | toJson }}
      {{- include "rljob.containerSettings" . | nindent 6 }}
