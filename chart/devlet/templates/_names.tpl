{{- define "devlet.labels" -}}
app.kubernetes.io/name: devlet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "devlet.namespaced" -}}
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "devlet.labels" . | nindent 4 }}
{{- end }}

{{- /* Takes the root and a name. */}}
{{- define "devlet.clusterWide" -}}
metadata:
  name: {{ index . 1 | quote }}
  labels: {{- include "devlet.labels" (index . 0) | nindent 4 }}
{{- end }}

{{- define "devlet.clusterName" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}
{{- end }}

{{- /* For text that is no DNS label: a readable slug and a hash, as devlet.model.names.dns_label gives. */}}
{{- define "devlet.slug" -}}
{{ regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trimAll "-" | trunc 52 | trimAll "-" }}-{{ sha256sum . | trunc 10 }}
{{- end }}
