{{- $name := printf "%s-server" (include "hedgerow.name" .) }}
{{- $run := printf "/results/%v" .Values.server.run }}
# A run ends, so the server is a Job. A Job cannot be changed, so each revision has its own, which resumes the run.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-{{ .Release.Revision }}
  labels: {{- include "hedgerow.labels" . | nindent 4 }}
spec:
  # The server also exits when its clients stay away, and must be there when they return.
  backoffLimit: 1000000
  template:
    metadata:
      labels: {{- include "hedgerow.labels" . | nindent 8 }}
        app.kubernetes.io/component: server
    spec: {{- include "hedgerow.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: server
          {{- include "hedgerow.container" . | nindent 10 }}
          args:
            - server
            - --address=0.0.0.0:9092
            - --credentials=/credentials
            - {{ include "hedgerow.argument" (printf "--out=%s" $run) }}
            - --resume
            {{- if .Values.server.schema }}
            - --schema=/schema/schema.json
            {{- end }}
            {{- range $key, $value := .Values.server.settings }}
            - {{ include "hedgerow.argument" (printf "--set=%s=%s" $key (kindIs "string" $value | ternary $value (toJson $value))) }}
            {{- end }}
            {{- range .Values.server.args }}
            - {{ include "hedgerow.argument" . }}
            {{- end }}
          env: {{ prepend .Values.server.env (dict "name" "HEDGEROW_DATA" "value" "/results/data") | toJson }}
          ports:
            - {name: grpc, containerPort: 9092}
          resources: {{ toJson .Values.server.resources }}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            tcpSocket: {port: grpc}
          # A hung process still accepts connections, but its heartbeat stops.
          livenessProbe:
            exec:
              command: [sh, -c, 'find "$0" -mmin -2 | grep -q .', {{ printf "%s/.heartbeat.json" $run | toJson }}]
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts:
            - {name: results, mountPath: /results}
            # The whole Secret and no subPath, so that a changed roster reaches the running server.
            - {name: credentials, mountPath: /credentials, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.server.schema }}
            - {name: schema, mountPath: /schema, readOnly: true}
            {{- end }}
      volumes:
        - name: results
          persistentVolumeClaim: {claimName: {{ .Values.server.storage.existingClaim | default $name | quote }}}
        - name: credentials
          secret: {secretName: {{ required "server.secret must name the server's Secret" .Values.server.secret | quote }}, defaultMode: 288}
        - name: tmp
          emptyDir: {}
        {{- if .Values.server.schema }}
        - name: schema
          configMap: {name: {{ $name }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "hedgerow.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "hedgerow.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - {name: grpc, port: {{ int .Values.service.port }}, targetPort: grpc}
{{- with .Values.server.schema }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  schema.json: {{ toJson . }}
{{- end }}
{{- if not .Values.server.storage.existingClaim }}
---
{{ include "hedgerow.claim" (dict "name" $name "storage" .Values.server.storage) }}
{{- end }}
