{{- define "quantcal.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "quantcal.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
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
