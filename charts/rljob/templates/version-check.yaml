{{- /* Helm renders from Z to A, so this speaks before a template stumbles on a value that old releases lack. */}}
{{- include "rljob.checkVersion" . }}
