{{- /* RBAC cannot choose pods by their labels, so these cover the whole namespace, as Kubernetes' own `view` does. */}}
{{- define "rljob.readingRules" }}
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: ["", events.k8s.io], resources: [events], verbs: [get, list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
{{- end }}
{{- if .Values.userRoles.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rljob-view
  labels:
    {{- include "rljob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [rljob.dev]
    resources: [rljobs, rljobs/status, rljobs/scale, rlprofiles, rlprofiles/status, rltransfers]
    verbs: [get, list, watch]
  {{- include "rljob.readingRules" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rljob-edit
  labels:
    {{- include "rljob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [rljob.dev]
    resources: [rljobs, rljobs/scale, rlprofiles]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  {{- include "rljob.readingRules" . }}
  # For `kubectl rljob`. The operator makes these pods, which can do nothing that a job's driver could not.
  - {apiGroups: [rljob.dev], resources: [rltransfers], verbs: [get, list, watch, create, delete]}
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
    resourceNames:
      {{- range until 16 }}
      - rljob-transfer-{{ . }}
      {{- end }}
{{- end }}
