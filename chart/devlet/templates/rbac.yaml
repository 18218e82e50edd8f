{{- define "devlet.binding" -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ index . 1 | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ (index . 0).Release.Name | quote }}
    namespace: {{ (index . 0).Release.Namespace | quote }}
{{- end -}}

{{- $name := include "devlet.clusterName" . -}}
apiVersion: v1
kind: ServiceAccount
{{ include "devlet.namespaced" . }}
automountServiceAccountToken: false
{{- with include "devlet.rules" . | fromJsonArray }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "devlet.clusterWide" (list $ $name) }}
rules: {{- toYaml . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "devlet.clusterWide" (list $ $name) }}
{{ include "devlet.binding" (list $ $name) }}
{{- end }}
{{- with (include "devlet.folders" . | fromJson).scc }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "devlet.namespaced" $ }}
{{ include "devlet.binding" (list $ (print "system:openshift:scc:" .)) }}
{{- end }}
