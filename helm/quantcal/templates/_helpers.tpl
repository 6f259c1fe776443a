{{- define "quantcal.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{/* A release's name has at most 53 characters, and a Service's 63. */}}
{{- define "quantcal.metricsName" -}}
{{ .Release.Name | replace "." "-" }}-metrics
{{- end }}

{{/* Each job's NetworkPolicy admits this label, so it is not .Chart.Name, which an alias changes. */}}
{{- define "quantcal.selector" -}}
app.kubernetes.io/name: quantcal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "quantcal.labels" -}}
{{ include "quantcal.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a list of an image's values and the chart. */}}
{{- define "quantcal.image" -}}
{{ (first .).repository }}:{{ (first .).tag | default (last .).AppVersion }}
{{- end }}
