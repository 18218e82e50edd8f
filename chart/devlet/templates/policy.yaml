{{- /* These say what RBAC cannot: an agent writes only what is its own node's. */}}

{{- define "devlet.policy" -}}
{{- $name := printf "%s.%s" (include "devlet.clusterName" .root) .topic -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "devlet.clusterWide" (list .root $name) }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "devlet.clusterWide" (list .root $name) }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ quote .group }}]
        apiVersions: ["*"]
        operations: {{ toJson .operations }}
        resources: [{{ .resource }}]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .root.Release.Namespace }}:{{ .root.Release.Name }}"
  variables:
    - name: node
      expression: request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    {{- range $name, $expression := .variables }}
    - name: {{ $name }}
      expression: {{ quote $expression }}
    {{- end }}
  validations:
    - expression: variables.node != ""
      message: devlet may write only with the token of a pod on a node
{{- end }}

{{- /* CEL for: no key k of the field is added, changed or removed, unless the exception holds for it. */}}
{{- define "devlet.sameExcept" }}
{{- $after := print "variables.after." (first .) }}
{{- $before := print "variables.before." (first .) }}
{{- printf "[%s, %s].all(m, m.all(k, %s || %s[?k] == %s[?k]))" $after $before (last .) $after $before }}
{{- end }}

{{- $names := list }}
{{- $domains := list }}
{{- $labelling := list }}
{{- range include "devlet.drivers" . | fromJsonArray }}
  {{- if .labelsNode }}
    {{- $labelling = append $labelling .name }}
  {{- end }}
  {{- if has "dra" .apis }}
    {{- $names = append $names .name }}
    {{- if has "device-plugin" .apis }}
      {{- $domains = append $domains .domain }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $again := "after a change of drivers, apply its manifests again" }}

{{- if $names }}
---
{{ include "devlet.policy" (dict
  "root" . "topic" "slices" "group" "resource.k8s.io" "resource" "resourceslices" "operations" (list "CREATE" "UPDATE" "DELETE")
  "variables" (dict "slices" "[dyn(object), dyn(oldObject)].filter(s, s != null)")
) }}
    - expression: variables.slices.all(s, s.spec.?nodeName.orValue("") == variables.node)
      message: devlet may write only the slices of the node that it runs on
    - expression: object == null || object.spec.pool.name == variables.node
      message: devlet may publish only the pool that is named after its node
    - expression: {{ printf "variables.slices.all(s, s.spec.driver in %s)" (uniq $names | sortAlpha | toJson) | quote }}
      message: devlet may write only the slices of its own drivers; {{ $again }}
{{- $metadata := include "devlet.sameExcept" (list "metadata" `k == "managedFields"`) }}
{{- $status := include "devlet.sameExcept" (list "status" `k == "devices"`) }}
---
{{ include "devlet.policy" (dict
  "root" . "topic" "claims" "group" "resource.k8s.io" "resource" "resourceclaims/status" "operations" (list "UPDATE")
  "variables" (dict
    "after" "dyn(object)" "before" "dyn(oldObject)"
    "others" (printf "[variables.after, variables.before].map(c, c.?status.?devices.orValue([]).filter(d, !(d.driver in %s)))" (uniq $names | sortAlpha | toJson))
    "terms" "variables.before.?status.?allocation.?nodeSelector.?nodeSelectorTerms.orValue([])"
  )
) }}
    - expression: size(variables.terms) == 1 && variables.terms[0].?matchFields.orValue([]).exists(f, f.key == "metadata.name" && f.operator == "In" && f.values == [variables.node])
      message: devlet may write the status only of claims that are allocated on its own node
    - expression: {{ printf "%s && %s" $metadata $status | quote }}
      message: devlet may change nothing of a claim but status.devices
    - expression: variables.others.all(a, variables.others.all(b, a.all(d, d in b)))
      message: devlet may write only the entries of its own drivers; {{ $again }}
{{- end }}

{{- if $domains }}
{{- $metadata := include "devlet.sameExcept" (list "metadata" `k == "managedFields"`) }}
{{- $status := include "devlet.sameExcept" (list "status" `k == "allocatable"`) }}
{{- $ours := printf `k.contains("/") && k.split("/")[0] in %s` (uniq $domains | sortAlpha | toJson) }}
---
{{ include "devlet.policy" (dict
  "root" . "topic" "node" "group" "" "resource" "nodes/status" "operations" (list "UPDATE")
  "variables" (dict "after" "dyn(object)" "before" "dyn(oldObject)")
) }}
    - expression: object.metadata.name == variables.node
      message: devlet may write the status of its own node only
    - expression: {{ printf "%s && %s" $metadata $status | quote }}
      message: devlet may change nothing of its node but status.allocatable
    - expression: {{ include "devlet.sameExcept" (list "status.allocatable" $ours) | quote }}
      message: devlet may change only the counts of its own resources; {{ $again }}
{{- end }}

{{- if $labelling }}
{{- $metadata := include "devlet.sameExcept" (list "metadata" `k in ["managedFields", "labels"]`) }}
{{- $ours := printf `k.contains("/") && k.split("/")[0] in %s` (uniq $labelling | sortAlpha | toJson) }}
---
{{ include "devlet.policy" (dict
  "root" . "topic" "labels" "group" "" "resource" "nodes" "operations" (list "UPDATE")
  "variables" (dict "after" "dyn(object)" "before" "dyn(oldObject)")
) }}
    - expression: object.metadata.name == variables.node
      message: devlet may label its own node only
    - expression: {{ printf "%s && variables.after.?spec == variables.before.?spec" $metadata | quote }}
      message: devlet may change nothing of its node but labels
    - expression: {{ include "devlet.sameExcept" (list "metadata.labels" $ours) | quote }}
      message: devlet may change only the labels of its own drivers; {{ $again }}
{{- end }}
