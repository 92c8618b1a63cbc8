{{- /*
The plainest breaches of guardRails, refused at `kubectl apply`. The operator checks every rail on the pods that it renders,
so this policy may miss a breach, and ignores a template that it cannot read. It must refuse nothing that the operator allows:
it leaves out any field that `defaults` mention.
*/}}
{{- define "rljob.matches" -}}
{{- $patterns := list }}
{{- range . }}{{ $patterns = append $patterns (regexQuoteMeta . | replace "\\*" ".*") }}{{ end }}
{{- printf "matches(%s)" (printf "^(%s)$" (join "|" $patterns) | toJson) }}
{{- end }}

{{- define "rljob.refusal" -}}
The cluster's guard rails refuse that. Change it, or ask the administrator for the chart's guardRails.{{ . }}.
{{- end }}

{{- if .Values.admissionPolicy.enabled }}
{{- $rails := .Values.guardRails }}
{{- $defaults := toJson .Values.defaults }}
{{- /* Each is the value that allows it, the field, and a condition on a template's pod spec. */}}
{{- $checks := list
  (list "serviceAccounts" "serviceAccount" "name another service account" (printf "pod.?serviceAccountName.orValue(null) != null && !(pod.serviceAccountName in ['', 'default']) && !pod.serviceAccountName.%s" (include "rljob.matches" $rails.serviceAccounts)))
  (list "allowTokens" "automountServiceAccountToken" "mount a service account's token" "pod.?automountServiceAccountToken.orValue(false) == true")
  (list "hostPaths" "hostPath" "mount a host path" (printf "%t && pod.?volumes.orValue([]).exists(volume, volume.?hostPath.path.hasValue())" (empty $rails.hostPaths)))
  (list "allowHostNetwork" "hostNetwork" "use hostNetwork" "pod.?hostNetwork.orValue(false) == true")
  (list "allowPrivileged" "hostPID" "use hostPID" "pod.?hostPID.orValue(false) == true")
  (list "allowPrivileged" "hostIPC" "use hostIPC" "pod.?hostIPC.orValue(false) == true")
  (list "allowPrivileged" "privileged" "have a privileged container" "(pod.?containers.orValue([]) + pod.?initContainers.orValue([])).exists(container, container.?securityContext.?privileged.orValue(false) == true)")
}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: guard-rails.{{ include "rljob.globalName" . }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [rljob.dev], apiVersions: ["*"], resources: [rljobs, rlprofiles], operations: [CREATE, UPDATE]}
    {{- with .Values.namespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
  matchConditions:
    - name: not-exempt
      expression: {{ printf "!request.namespace.%s" (include "rljob.matches" $rails.exemptNamespaces) | quote }}
  # An update is checked only in what it changes, so that a job from before a rail can still be suspended and scaled.
  variables:
    {{- /* Pairs of a template's field and its pod spec. */}}
    {{- range $name, $job := dict "pods" "object" "podsBefore" "oldObject" }}
    - name: {{ $name }}
      expression: >-
        [
        {{- range $field := list "" "driver." "head." "producers." "consumers." "reference.role." "critic.role." "teacher.role." "visionEncoder.role." }}
        [dyn("{{ $field }}podTemplate"), dyn({{ $job }}.spec.?{{ $field }}podTemplate.spec.orValue({}))],
        {{- end }}
        ] + {{ $job }}.spec.rewards.map(reward, [dyn("rewards[*].role.podTemplate"), dyn(reward.?role.podTemplate.spec.orValue({}))])
    {{- end }}
    - name: changed
      expression: variables.pods.filter(pair, oldObject == null || !(pair in variables.podsBefore))
  validations:
    {{- range $checks }}
    {{- if not (or (eq (toJson (get $rails (index . 0))) "true") (contains (index . 1) $defaults)) }}
    {{- $breaches := printf "variables.changed.filter(pair, [pair[1]].exists(pod, %s))" (index . 3) }}
    - expression: {{ printf "size(%s) == 0" $breaches | quote }}
      messageExpression: {{ printf "'spec.' + string(%s[0][0]) + %s" $breaches (printf " would %s. %s" (index . 2) (include "rljob.refusal" (index . 0)) | toJson) | quote }}
    {{- end }}
    {{- end }}
    {{- if not $rails.allowDriverDevices }}
    {{- range $role := list "driver" "head" }}
    {{- if not (contains "/" (toJson (list $.Values.defaults.podTemplate (get $.Values.defaults.roles $role)))) }}
    - expression: >-
        oldObject != null && object.spec.{{ $role }}.?resources == oldObject.spec.{{ $role }}.?resources ||
        !object.spec.{{ $role }}.?resources.limits.orValue({}).exists(name, name.contains("/") &&
        string(object.spec.{{ $role }}.resources.limits[name]) != "0")
      message: "spec.{{ $role }}.resources would take a GPU or another device. {{ include "rljob.refusal" "allowDriverDevices" }}"
    {{- end }}
    {{- end }}
    {{- end }}
    - expression: >-
        oldObject != null || {{ $rails.allowAnyStoragePath }} || !has(object.spec.storage.path) ||
        object.spec.storage.path.startsWith(request.namespace + "/")
      messageExpression: >-
        "spec.storage.path does not begin with " + request.namespace + "/. {{ include "rljob.refusal" "allowAnyStoragePath" }}"
    {{- $uris := list }}
    {{- range $rails.storageUris }}{{ $uris = append $uris (trimSuffix "/" .) }}{{ end }}
    - expression: {{ printf "oldObject != null || !has(object.spec.storage.uri) || object.spec.storage.uri.find('.*[^/]').%s" (include "rljob.matches" $uris) | quote }}
      message: {{ printf "spec.storage.uri is none of: %s. %s" (join ", " $rails.storageUris) (include "rljob.refusal" "storageUris") | quote }}
    {{- $images := append $rails.images (include "rljob.runtimeImage" .) }}
    - expression: {{ printf "!has(object.spec.image) || oldObject != null && oldObject.spec.?image == object.spec.?image || object.spec.image.%s" (include "rljob.matches" $images) | quote }}
      message: {{ printf "spec.image is none of: %s. %s" (join ", " $images) (include "rljob.refusal" "images") | quote }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: guard-rails.{{ include "rljob.globalName" . }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  policyName: guard-rails.{{ include "rljob.globalName" . }}
  validationActions: [Deny]
{{- end }}
