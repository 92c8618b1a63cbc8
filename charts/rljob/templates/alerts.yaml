{{- if and (include "rljob.monitored" .) .Values.monitoring.alerts.enabled }}
{{- $settings := .Values.monitoring.alerts }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $rules := list }}
{{- $names := list }}
{{- range $rule := $group.rules }}
{{- $names = append $names $rule.alert }}
{{- $override := get $settings.overrides $rule.alert | default dict }}
{{- with $settings.runbookUrl }}
{{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) }}
{{- end }}
{{- if dig "enabled" true $override }}
{{- $rules = append $rules (mergeOverwrite $rule (dict "labels" (deepCopy $settings.labels)) (omit $override "enabled")) }}
{{- end }}
{{- end }}
{{- range $name, $_ := $settings.overrides }}
{{- if not (has $name $names) }}
{{- fail (printf "monitoring.alerts.overrides has %q, which is no alert. Use one of %s." $name (join ", " $names)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "rljob.name" . }}
  {{- include "rljob.monitoringMetadata" . | nindent 2 }}
spec:
  groups:
    - name: {{ $group.name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
