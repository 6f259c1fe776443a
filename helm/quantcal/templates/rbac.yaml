apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "quantcal.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "quantcal.labels" . | nindent 4 }}
{{- /* Each served namespace gets a Role. When all are served, there is one ClusterRole. */}}
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "quantcal.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "quantcal.labels" $ | nindent 4 }}
rules:
  - apiGroups: [quantcal.dev]
    resources: [calibrationjobs]
    verbs: [get, list, watch]
  - apiGroups: [quantcal.dev]
    resources: [calibrationjobs/status]
    verbs: [update]
  # Jobs and RayClusters are never edited, so a queue's edits to them are never undone.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, delete]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [list, watch, create, delete]
  # A policy is handed to the driver's Job. Changing an owner also takes the right to delete.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, create, patch, delete]
  # A driver's pod is kept past its Job, and a sidecar that outlives its worker is stopped.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "quantcal.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "quantcal.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "quantcal.name" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "quantcal.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
