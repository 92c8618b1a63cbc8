{{/* An image that the values do not name is the one of this chart's version, in `registry`. */}}
{{- define "rljob.imagePrefix" -}}
{{- include "rljob.checkVersion" . -}}
{{ with .Values.registry }}{{ trimSuffix "/" . }}/{{ end }}
{{- end }}

{{- define "rljob.operatorImage" -}}
{{ .Values.image | default (printf "%srljob-operator:%s" (include "rljob.imagePrefix" .) .Chart.AppVersion) }}
{{- end }}

{{- define "rljob.runtimeImage" -}}
{{ .Values.defaults.image | default (printf "%srljob-runtime:%s" (include "rljob.imagePrefix" .) .Chart.AppVersion) }}
{{- end }}

{{/* Fails with the right command where values of an earlier release would put its operator under this chart's CRDs. */}}
{{- define "rljob.checkVersion" -}}
{{- $image := .Values.image | default "" -}}
{{- $version := regexFind "(^|/)rljob-operator:[0-9]+[.][0-9]+[.][0-9]+$" $image | splitList ":" | last -}}
{{- $command := printf "helm upgrade %s CHART -n %s --reset-then-reuse-values" .Release.Name .Release.Namespace -}}
{{- if $version -}}
{{- $prefix := trimSuffix (print "rljob-operator:" $version) $image -}}
{{- $command = printf "%s --set registry=%s --set image=" $command (trimSuffix "/" $prefix) -}}
{{- if eq (.Values.defaults.image | default "") (print $prefix "rljob-runtime:" $version) -}}
{{- $command = print $command " --set defaults.image=" -}}
{{- end -}}
{{- end -}}
{{- if not (hasKey .Values "registry") -}}
{{- fail (print "--reuse-values keeps the defaults of the chart that is installed, and with them its images. Run: " $command) -}}
{{- end -}}
{{- if and $version (semverCompare (print ">" $version) .Chart.AppVersion) -}}
{{- $fault := printf "image is %s, which is older than this chart's %s." $image .Chart.AppVersion -}}
{{- fail (print $fault " Set registry in its place, there and in any file of values, and the images follow the chart: " $command) -}}
{{- end -}}
{{- end }}
