{{- define "space-kernels.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "space-kernels.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "space-kernels.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "space-kernels.priorityClass" -}}
{{ printf "%s.%s" .Release.Namespace .Release.Name | quote }}
{{- end }}

{{/* A table as TOML's dotted keys. Helm's own toToml can write 2 as 2.0. */}}
{{- define "space-kernels.toml" }}
{{- range $key, $value := .table }}
{{- $name := print $.prefix (toJson $key) }}
{{- if and (kindIs "map" $value) $value }}
{{- include "space-kernels.toml" (dict "prefix" (print $name ".") "table" $value) }}
{{- else if not (kindIs "invalid" $value) }}
{{ $name }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}
