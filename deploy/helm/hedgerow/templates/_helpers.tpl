{{/* Short enough for a Job's longest suffix. */}}
{{- define "hedgerow.name" -}}
{{ .Release.Name | trunc 44 | trimSuffix "-" }}
{{- end }}

{{- define "hedgerow.labels" -}}
app.kubernetes.io/name: hedgerow
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "hedgerow.pod" -}}
restartPolicy: OnFailure
automountServiceAccountToken: false
# Kubernetes would otherwise name variables after the Service, which can begin with HEDGEROW_.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int .Values.user }}
  runAsGroup: {{ int .Values.user }}
  fsGroup: {{ int .Values.user }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "hedgerow.container" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [hedgerow]
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Arguments, in which Kubernetes must not expand $(NAME). */}}
{{- define "hedgerow.argument" -}}
{{ toString . | replace "$" "$$" | toJson }}
{{- end }}

{{- define "hedgerow.claim" -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .name }}
  annotations:
    # Uninstalling must lose neither a run nor a privacy budget.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .storage.size }}}
{{- end }}
