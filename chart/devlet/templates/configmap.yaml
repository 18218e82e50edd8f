apiVersion: v1
kind: ConfigMap
{{- /* Not last, where Helm would trim the end of a file. */}}
data: {{- dict "devlet.yaml" .Values.config | merge (deepCopy .Values.files) | toYaml | nindent 2 }}
{{ include "devlet.namespaced" . }}
