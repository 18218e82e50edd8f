{{- /* The agent's RBAC rules, as JSON, by src/devlet/kube/rights.py. With none, it needs no token. */}}
{{- define "devlet.rules" }}
{{- $dra := false }}
{{- $both := false }}
{{- $labels := false }}
{{- $asked := list }}
{{- range include "devlet.drivers" . | fromJsonArray }}
  {{- $dra = or $dra (has "dra" .apis) }}
  {{- $both = or $both (and (has "dra" .apis) (has "device-plugin" .apis)) }}
  {{- $labels = or $labels .nodeLabels }}
  {{- $asked = concat $asked (.rules | default list) }}
{{- end }}
{{- $rules := list }}
{{- range list
  (list $dra "" "events" "create")
  (list (or $dra $labels) "" "nodes" "get")
  (list $both "" "nodes/status" "patch")
  (list $dra "resource.k8s.io" "resourceclaims" "get")
  (list $dra "resource.k8s.io" "resourceslices" "list watch create update delete")
}}
  {{- if first . }}
    {{- $rules = append $rules (dict "apiGroups" (list (index . 1)) "resources" (list (index . 2)) "verbs" (splitList " " (last .))) }}
  {{- end }}
{{- end }}
{{- concat $rules $asked | toJson | fromJsonArray | uniq | toJson }}
{{- end }}
