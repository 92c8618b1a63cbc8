{{- /* The checks that need the chart's values or the job's labels, and so cannot be in the CRD. The operator repeats them. */}}
{{- if .Values.admissionPolicy.enabled }}
{{- $pools := list }}
{{- range .Values.nodePools }}{{ $pools = append $pools .name }}{{ end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "rljob.globalName" . }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [rljob.dev], apiVersions: ["*"], resources: [rljobs, rlprofiles], operations: [CREATE, UPDATE]}
    {{- with .Values.namespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
  # An update is checked only in what it changes, so that a job can be suspended after its pool is withdrawn.
  variables:
    - name: pools
      expression: {{ printf "%s + object.spec.nodePools.map(pool, pool.name)" (toJson $pools) | quote }}
    {{- /* Pairs of a role's field and its pool, which is empty if it names none. */}}
    {{- range $name, $job := dict "named" "object" "namedBefore" "oldObject" }}
    - name: {{ $name }}
      expression: >-
        [
        {{- range $field := list "driver" "head" "producers" "consumers" "reference.role" "critic.role" "teacher.role" "visionEncoder.role" }}
        ["{{ $field }}", string({{ $job }}.spec.?{{ $field }}.pool.orValue(""))],
        {{- end }}
        ] + {{ $job }}.spec.rewards.map(reward, ["rewards[*].role", string(reward.?role.pool.orValue(""))])
    {{- end }}
    - name: unknown
      expression: >-
        variables.named.filter(role, role[1] != "" && !(role[1] in variables.pools) &&
        !(oldObject != null && role in variables.namedBefore && object.spec.nodePools == oldObject.spec.nodePools))
  validations:
    - expression: oldObject != null || has(object.spec.storage.persistentVolumeClaim) || has(object.spec.storage.uri)
      message: "spec.storage: a job on a cluster needs a run folder. Set persistentVolumeClaim or uri."
    {{- if not .Values.allowJobNodePools }}
    - expression: size(object.spec.nodePools) == 0 || (oldObject != null && object.spec.nodePools == oldObject.spec.nodePools)
      message: "spec.nodePools: jobs may not define node pools on this cluster. Name one of the administrator's."
    {{- end }}
    - expression: >-
        object.kind != "RLJob" || !has(object.spec.producers.autoscale) ||
        !object.metadata.?labels[?"kueue.x-k8s.io/queue-name"].hasValue()
      message: "spec.producers.autoscale cannot be used with the label kueue.x-k8s.io/queue-name: a queue admits a job at one size."
    {{- with .Values.defaults.queue }}
    - expression: >-
        object.kind != "RLJob" || !has(object.spec.producers.autoscale) ||
        (oldObject != null && has(oldObject.spec.producers.autoscale))
      message: "spec.producers.autoscale cannot be used on this cluster: jobs go to the queue '{{ . }}', which admits a job at one size."
    {{- end }}
    - expression: size(variables.unknown) == 0
      messageExpression: >-
        "spec." + variables.unknown[0][0] + ".pool: '" + variables.unknown[0][1] + "' is not a node pool. The cluster's are: {{
        join ", " $pools | default "none" }}.{{ if $.Values.allowJobNodePools }} A job can add its own in spec.nodePools.{{ end }}"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "rljob.globalName" . }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  policyName: {{ include "rljob.globalName" . }}
  validationActions: [Deny]
{{- end }}
