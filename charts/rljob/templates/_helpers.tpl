{{- define "rljob.name" -}}
{{ contains "rljob" .Release.Name | ternary .Release.Name (print .Release.Name "-rljob") }}-operator
{{- end }}

{{- define "rljob.containersName" -}}
{{ include "rljob.name" . | trimSuffix "-operator" | trunc 52 }}-containers
{{- end }}

{{/* For objects outside the release's namespace, where two releases must not meet. */}}
{{- define "rljob.globalName" -}}
{{ include "rljob.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{/* Each job's NetworkPolicy admits the operator by this name. */}}
{{- define "rljob.selector" -}}
app.kubernetes.io/name: rljob-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rljob.labels" -}}
{{ include "rljob.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "rljob.settings" -}}
{{- $settings := pick .Values "namespaces" "nodePools" "allowJobNodePools" "guardRails" "networkPolicy" "containers" "pollSeconds" -}}
{{- $_ := set $settings "defaults" (set (deepCopy .Values.defaults) "image" (include "rljob.runtimeImage" .)) -}}
{{- $_ := set $settings "containerService" (printf "http://%s.%s.svc:8080" (include "rljob.containersName" .) .Release.Namespace) -}}
{{- $_ := set $settings "networkPolicy" (include "rljob.networkPolicy" . | fromYaml) -}}
{{ set $settings "operatorNamespace" .Release.Namespace | toYaml }}
{{- end }}

{{/* What the pods of the operator and of the container service have in common. */}}
{{- define "rljob.podSettings" -}}
volumes:
  - name: settings
    configMap:
      name: {{ include "rljob.name" . }}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" "affinity" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
securityContext: {{ toJson .Values.podSecurityContext }}
{{- end }}

{{- define "rljob.containerSettings" -}}
image: {{ include "rljob.operatorImage" . | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
ports:
  - {name: http, containerPort: 8080}
resources: {{ toJson .Values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
volumeMounts:
  - {name: settings, mountPath: /etc/rljob, readOnly: true}
{{- end }}
