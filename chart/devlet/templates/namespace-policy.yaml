{{- /* These refuse a pod or a claim whose namespace is not in allowedNamespaces. devlet.deploy.namespace_policy explains the CEL. */}}

{{- /* Takes a list of globs. */}}
{{- define "devlet.globsAsRegex" }}
{{- range . }}
  {{- if not (and (kindIs "string" .) (regexMatch "^([-A-Za-z0-9._*?]|\\[!?[-A-Za-z0-9]+\\])+$" (toString .))) }}
    {{- fail (printf "Helm reads a name in allowedNamespaces as %v; give a name or a glob, in quotes" .) }}
  {{- end }}
{{- end }}
{{- join "|" . | replace "." "\\." | replace "*" ".*" | replace "?" "." | replace "[!" "[^" | printf "^(%s)$" }}
{{- end }}

{{- /* Takes one of devlet.drivers. */}}
{{- define "devlet.entryInCel" }}
{{- $names := dict }}
{{- $prefixes := list }}
{{- $served := has "device-plugin" .apis | ternary (list (printf "%s/" .domain)) list }}
{{- if has "dra" .apis }}
  {{- $served = append $served (printf "devices of %s/" .name) }}
{{- end }}
{{- range $prefix := $served }}
  {{- range $.resources }}
    {{- $_ := set $names (print $prefix .) . }}
  {{- else }}
    {{- $prefixes = append $prefixes $prefix }}
  {{- end }}
{{- end }}
{{- if has "dra" .apis }}
  {{- range .resources | default (keys .extended) }}
    {{- $valid := regexMatch "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$" . }}
    {{- $_ := set $names (printf "deviceclass.resource.kubernetes.io/%s.%s" ($valid | ternary . (include "devlet.slug" .)) $.name) . }}
  {{- end }}
  {{- range $resource, $name := .extended }}
    {{- $_ := set $names $name $resource }}
  {{- end }}
{{- end }}
{{- $rules := list }}
{{- range $key, $globs := .allowed }}
  {{- $spelled := regexReplaceAll "[*?]|\\[[^]]*\\]" $key "" }}
  {{- $specificity := eq $spelled $key | ternary 1 0 | add (len $spelled) | toString }}
  {{- $namespaces := include "devlet.globsAsRegex" (kindIs "slice" $globs | ternary $globs (list $globs)) }}
  {{- $rules = append $rules (list $specificity (include "devlet.globsAsRegex" (list $key)) $namespaces) }}
{{- end }}
{{- printf `{"names": dyn(%s), "prefixes": dyn(%s), "required": dyn(%t), "rules": dyn(%s)}` (toJson $names) (toJson $prefixes) (.requiresAllowedNamespaces | default false) (toJson $rules) }}
{{- end }}

{{- /* Takes the root, the topic and the binding's other fields. */}}
{{- define "devlet.namespacePolicyHead" -}}
{{- $name := printf "%s.%s" (include "devlet.clusterName" (index . 0)) (index . 1) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "devlet.clusterWide" (list (index . 0) $name) }}
spec: {{ merge (dict "policyName" $name "validationActions" (list "Deny")) (index . 2) | toJson }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "devlet.clusterWide" (list (index . 0) $name) }}
{{- end }}

{{- /* The last variables, and the check. Takes the entries in CEL. */}}
{{- define "devlet.namespacePolicyTail" }}
    - name: entries
      expression: {{ join ", " . | printf "[%s]" | quote }}
    - name: refused
      expression: |-
        variables.asked.map(a, a.map(names, names.filter(n, [variables.entries.map(e, (n in e.names ? [e.names[n]] : e.prefixes.filter(p, n.startsWith(p)).map(p, n.substring(size(p)))).map(resource, e.rules.filter(r, resource.matches(r[1]))).map(rules, size(rules) == 0 ? (e.required ? "" : "yes") : (rules.all(r, request.namespace.matches(r[2]) || rules.exists(s, int(s[0]) > int(r[0]))) ? "yes" : "no")))].exists(answers, answers.exists(x, "no" in x) && !answers.exists(x, "yes" in x)))).filter(names, size(names) > 0)).filter(a, size(a) > 0)
  validations:
    - expression: size(variables.refused) == 0
      messageExpression: |-
        "namespace " + request.namespace + " may not use " + variables.refused[0][0][0] + "; add it to allowedNamespaces in devlet's config, and apply devlet's manifests again"
{{- end }}

{{- $drivers := include "devlet.drivers" . | fromJsonArray }}
{{- $names := list }}
{{- $domains := list }}
{{- $dra := false }}
{{- range $drivers }}
  {{- if .allowed }}
    {{- $names = append $names .name }}
    {{- $domains = append $domains .domain }}
    {{- $dra = or $dra (has "dra" .apis) }}
  {{- end }}
{{- end }}
{{- $entries := list }}
{{- range $drivers }}
  {{- if or (has .name $names) (has .domain $domains) }}
    {{- $entries = append $entries (include "devlet.entryInCel" .) }}
  {{- end }}
{{- end }}
{{- $version := "v1" }}
{{- range list "v1alpha3" "v1beta1" "v1beta2" "v1" }}
  {{- if $.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s/DeviceClass" .) }}
    {{- $version = . }}
  {{- end }}
{{- end }}

{{- if $entries }}
---
{{ include "devlet.namespacePolicyHead" (list . "allowed-pods" dict) }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [pods]}
  variables:
    - name: containers
      expression: |-
        dyn(object).spec.containers + dyn(object).spec.?initContainers.orValue([])
    - name: asked
      expression: |-
        variables.containers.map(c, [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].map(m, m.filter(k, k.contains("/") && m[k] != "0")))
{{- include "devlet.namespacePolicyTail" $entries }}
{{- end }}

{{- if $dra }}
---
{{ include "devlet.namespacePolicyHead" (list . "allowed-claims" dict) }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE], resources: [resourceclaims, resourceclaimtemplates]}
  variables:
    - name: spec
      expression: |-
        request.resource.resource == "resourceclaims" ? dyn(object).spec : dyn(object).spec.spec
    - name: asked
      expression: |-
        variables.spec.?devices.?requests.orValue([]).map(r, ([r.?exactly.orValue(r)] + r.?firstAvailable.orValue([])).filter(q, q.?deviceClassName.orValue("") != "" && !q.?adminAccess.orValue(false)).map(q, ["deviceclass.resource.kubernetes.io/" + q.deviceClassName]))
{{- include "devlet.namespacePolicyTail" $entries }}
{{- $slices := dict "selector" (dict "matchLabels" (dict "devlet/restricted" "true")) "parameterNotFoundAction" "Allow" }}
---
{{ include "devlet.namespacePolicyHead" (list . "allowed-devices" (dict "paramRef" $slices)) }}
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: resource.k8s.io/{{ $version }}, kind: ResourceSlice}
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
    - name: newly-allocated
      expression: |-
        dyn(object).?status.?allocation.hasValue() && !dyn(oldObject).?status.?allocation.hasValue()
  variables:
    - name: slice
      expression: |-
        dyn(params).spec
    - name: asked
      expression: |-
        dyn(object).status.allocation.?devices.?results.orValue([]).filter(r, r.driver == variables.slice.driver && r.pool == variables.slice.pool.name && r.?adminAccess.orValue(false) != true && !dyn(object).spec.devices.requests.exists(q, q.name == r.request && q.?adminAccess.orValue(false))).map(r, variables.slice.?devices.orValue([]).filter(d, d.name == r.device).map(d, ["devices of " + r.driver + "/" + d.?basic.orValue(d).attributes.resource.string]))
{{- include "devlet.namespacePolicyTail" $entries }}
{{- end }}
