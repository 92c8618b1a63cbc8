{{- /* The container service. It has an account of its own, so that the operator still cannot create or enter a pod. */}}
{{- if (.Values.containers).enabled }}
{{- $name := include "rljob.containersName" . }}
{{- $globalName := print $name "." .Release.Namespace }}
{{- $selector := dict "app.kubernetes.io/name" "rljob-containers" "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := merge (deepCopy $selector) (include "rljob.labels" . | fromYaml) | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: http, port: 8080}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
spec:
  # It holds the leases, and deletes every episode's pod that has none. So there must never be two.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        # A restart costs the episodes under way, so only the values that it reads cause one.
        checksum/settings: {{ pick .Values "containers" "namespaces" | toYaml | sha256sum | quote }}
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        karpenter.sh/do-not-disrupt: "true"
    spec:
      serviceAccountName: {{ $name }}
      {{- include "rljob.podSettings" . | nindent 6 }}
      containers:
        - name: containers
          command: [rljob-operator, containers, --values=/etc/rljob/values.yaml, {{ print "--image=" (include "rljob.operatorImage" .) | quote }}]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 20
          {{- include "rljob.containerSettings" . | nindent 10 }}
{{- range $namespace := .Values.namespaces | default (list "") | uniq }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $globalName }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{ $labels }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, create, delete]}
  # An exec over a WebSocket is a `get`, and from Kubernetes 1.35 a `create` too.
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $globalName }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{ $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $globalName }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- if .Values.admissionPolicy.enabled }}
---
# RBAC cannot hold a right to the pods of one kind.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $globalName }}
  labels: {{ $labels }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/exec], operations: [CREATE, DELETE, CONNECT]}
  matchConditions:
    - name: by-the-service
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  validations:
    - expression: request.name.startsWith("rljob-episode-")
      message: The container service may touch only episodes' pods.
    - expression: request.operation != "CREATE" || object.spec.automountServiceAccountToken == false
      message: An episode's pod may not have a service-account token.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $globalName }}
  labels: {{ $labels }}
spec:
  policyName: {{ $globalName }}
  validationActions: [Deny]
{{- end }}
{{- end }}
