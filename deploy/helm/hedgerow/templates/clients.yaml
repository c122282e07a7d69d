{{- range $place, $client := .Values.clients }}
{{- $secret := required "each client needs a secret" $client.secret }}
{{- /* Named after the Secret, so that reordering the list gives no client another's budget. */}}
{{- $name := printf "%s-%s" (include "hedgerow.name" $) (sha256sum $secret | trunc 8) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-{{ $.Release.Revision }}
  labels: {{- include "hedgerow.labels" $ | nindent 4 }}
spec:
  backoffLimit: 1000000
  template:
    metadata:
      labels: {{- include "hedgerow.labels" $ | nindent 8 }}
        app.kubernetes.io/component: client
    spec: {{- include "hedgerow.pod" $ | nindent 6 }}
      containers:
        - name: client
          {{- include "hedgerow.container" $ | nindent 10 }}
          args:
            - client
            - --server={{ include "hedgerow.name" $ }}-server:{{ int $.Values.service.port }}
            - --credential=/credential
            {{- range $client.args }}
            - {{ include "hedgerow.argument" . }}
            {{- end }}
          env:
            - {name: HEDGEROW_DATA, value: /state/data}
          resources: {{ $client.resources | default dict | toJson }}
          volumeMounts:
            - {name: credential, mountPath: /credential, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            {{- if $client.dataClaim }}
            - {name: site, mountPath: /site, readOnly: true}
            {{- end }}
      volumes:
        - name: credential
          secret: {secretName: {{ quote $secret }}, defaultMode: 288}
        - name: state
          persistentVolumeClaim: {claimName: {{ $name }}}
        - name: tmp
          emptyDir: {}
        {{- with $client.dataClaim }}
        - name: site
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
---
{{ include "hedgerow.claim" (dict "name" $name "storage" $.Values.clientStorage) }}
{{- end }}
