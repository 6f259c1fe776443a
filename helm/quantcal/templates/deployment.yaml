apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "quantcal.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "quantcal.labels" . | nindent 4 }}
spec:
  # Only one operator runs at a time, even in an upgrade. Running stages go on without it.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "quantcal.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "quantcal.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "quantcal.name" . }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ include "quantcal.image" (list .Values.operator.image .Chart) | quote }}
          imagePullPolicy: {{ .Values.operator.image.pullPolicy }}
          args:
            - {{ print "--worker-image=" (include "quantcal.image" (list .Values.worker.image .Chart)) | quote }}
            - --own-namespace={{ .Release.Namespace }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- range .Values.allowedImages }}
            - {{ print "--allowed-image=" . | quote }}
            {{- end }}
            {{- if .Values.allowRemoteCode }}
            - --allow-remote-code
            {{- end }}
            {{- if .Values.allowRdma }}
            - --allow-rdma
            {{- end }}
            - --log-format={{ .Values.operator.logFormat }}
            - --health-port=8080
            - --metrics-port=9090
          env:
            # Without this, kopf asks for the user's name, which an assigned user id does not have.
            - name: POD_ID
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - name: health
              containerPort: 8080
            - name: metrics
              containerPort: 9090
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values.operator $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
