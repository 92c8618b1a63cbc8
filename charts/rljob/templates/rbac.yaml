apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rljob.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
{{- /* A Role in each named namespace, or else one ClusterRole. */}}
{{- range $namespace := .Values.namespaces | default (list "") | uniq }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "rljob.globalName" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rljob.labels" $ | nindent 4 }}
rules:
  # `delete` is for ttlSecondsAfterFinished.
  - {apiGroups: [rljob.dev], resources: [rljobs, rlprofiles], verbs: [list, watch, delete]}
  - {apiGroups: [rljob.dev], resources: [rljobs/status, rlprofiles/status], verbs: [patch]}
  # For owner references that hold up a foreground deletion. The operator sets no finalizer.
  - {apiGroups: [rljob.dev], resources: [rljobs/finalizers, rlprofiles/finalizers], verbs: [update]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list, watch, create, patch, delete]}
  # `patch` stops a driver and keeps its log, and tells it of a change to producers.autoscale.
  # `delete` removes a producer that is stuck on a lost node, which KubeRay would not replace.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
  {{- if or $.Values.networkPolicy.enabled ($.Values.containers).enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "rljob.globalName" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rljob.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "rljob.globalName" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "rljob.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
