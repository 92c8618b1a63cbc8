apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rljob.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "rljob.name" . }}-election
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
rules:
  # `create` cannot be held to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ include "rljob.name" . }}], verbs: [get, update, patch]}
  # No replica leads while a pod of 0.1.0 runs, which acts without a lease.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "rljob.name" . }}-election
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "rljob.name" . }}-election
subjects:
  - kind: ServiceAccount
    name: {{ include "rljob.name" . }}
    namespace: {{ .Release.Namespace | quote }}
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
  # `patch` names the job's queue on a driver that Kueue holds for lack of one.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list, watch, create, patch, delete]}
  # `patch` stops a driver and keeps its log, and tells it of a change to producers.autoscale.
  # `delete` replaces Ray pods between attempts, and removes any that is stuck on a lost node.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [create]}
  # The pods through which `kubectl rljob` copies files.
  - {apiGroups: [rljob.dev], resources: [rltransfers], verbs: [get, list, watch, delete]}
  - {apiGroups: [rljob.dev], resources: [rltransfers/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, create]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues], resourceNames: [default], verbs: [get]}
  # For the requests that follow from the estimate.
  - {apiGroups: [""], resources: [limitranges], verbs: [list]}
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
