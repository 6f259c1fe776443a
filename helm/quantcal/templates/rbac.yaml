apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "quantcal.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "quantcal.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "quantcal.name" . }}
  labels:
    {{- include "quantcal.labels" . | nindent 4 }}
rules:
  - apiGroups: [quantcal.dev]
    resources: [calibrationjobs]
    verbs: [get, list, watch]
  - apiGroups: [quantcal.dev]
    resources: [calibrationjobs/status]
    verbs: [update]
  # Children are created once and never edited, so a queue's edits to them are never undone.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, delete]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [list, watch, create, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "quantcal.name" . }}
  labels:
    {{- include "quantcal.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "quantcal.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "quantcal.name" . }}
    namespace: {{ .Release.Namespace | quote }}
