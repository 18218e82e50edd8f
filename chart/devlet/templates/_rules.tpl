{{- /* The agent's RBAC rules, as JSON, by src/devlet/kube/rights.py. With none, it needs no token. */}}
{{- define "devlet.rules" }}
{{- $dra := false }}
{{- $both := false }}
{{- $labels := false }}
{{- $attaches := false }}
{{- $labelsNode := false }}
{{- $asked := list }}
{{- $names := list }}
{{- range include "devlet.drivers" . | fromJsonArray }}
  {{- $dra = or $dra (has "dra" .apis) }}
  {{- if has "dra" .apis }}
    {{- $names = append $names .name }}
  {{- end }}
  {{- $both = or $both (and (has "dra" .apis) (has "device-plugin" .apis)) }}
  {{- $labels = or $labels .nodeLabels }}
  {{- $attaches = or $attaches .attaches }}
  {{- $labelsNode = or $labelsNode .labelsNode }}
  {{- $asked = concat $asked (.rules | default list) }}
{{- end }}
{{- $rules := list }}
{{- range list
  (list $dra "" "events" "create")
  (list (or $dra $labels) "" "nodes" "get")
  (list $both "" "nodes/status" "patch")
  (list $attaches "" "pods" "get")
  (list $dra "resource.k8s.io" "resourceclaims" "get")
  (list $dra "resource.k8s.io" "resourceclaims" "list")
  (list $dra "resource.k8s.io" "resourceclaims/driver" "associated-node:patch")
  (list $dra "resource.k8s.io" "resourceclaims/status" "patch")
  (list $dra "resource.k8s.io" "resourceslices" "list watch create update delete")
  (list $labelsNode "" "nodes" "patch")
}}
  {{- if first . }}
    {{- $rule := dict "apiGroups" (list (index . 1)) "resources" (list (index . 2)) "verbs" (splitList " " (last .)) }}
    {{- if eq (index . 2) "resourceclaims/driver" }}
      {{- $_ := set $rule "resourceNames" (uniq $names | sortAlpha) }}
    {{- end }}
    {{- $rules = append $rules $rule }}
  {{- end }}
{{- end }}
{{- concat $rules $asked | toJson | fromJsonArray | uniq | toJson }}
{{- end }}
