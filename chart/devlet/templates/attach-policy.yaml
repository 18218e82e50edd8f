{{- /* This refuses a pod that could start before a shared claim is attached. devlet.deploy.attach_policy explains it. */}}

{{- $names := list }}
{{- range include "devlet.drivers" . | fromJsonArray }}
  {{- if .attaches }}
    {{- $names = append $names .name }}
  {{- end }}
{{- end }}
{{- $version := "v1" }}
{{- range list "v1alpha3" "v1beta1" "v1beta2" "v1" }}
  {{- if $.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s/DeviceClass" .) }}
    {{- $version = . }}
  {{- end }}
{{- end }}

{{- if $names }}
---
{{ include "devlet.namespacePolicyHead" (list . "attach-first" (dict "paramRef" (dict "selector" dict "parameterNotFoundAction" "Allow"))) }}
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: resource.k8s.io/{{ $version }}, kind: ResourceClaim}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: shares-a-claim
      expression: |-
        dyn(object).spec.?resourceClaims.orValue([]).exists(c, has(c.resourceClaimName))
  variables:
    - name: drivers
      expression: {{ uniq $names | sortAlpha | toJson | quote }}
    - name: pod
      expression: |-
        dyn(object)
    - name: names
      expression: |-
        variables.pod.spec.resourceClaims.filter(c, c.?resourceClaimName.orValue("") == dyn(params).metadata.name).map(c, c.name)
    - name: results
      expression: |-
        dyn(params).?status.?allocation.?devices.?results.orValue([]).filter(r, r.driver in variables.drivers && !r.?adminAccess.orValue(false) && variables.pod.metadata.?annotations[?(r.driver + "/may-start-unattached")].orValue("") != "true")
    - name: first
      expression: |-
        size(variables.pod.spec.?initContainers.orValue([])) > 0 ? [variables.pod.spec.initContainers[0]] : variables.pod.spec.containers
  validations:
    - expression: |-
        size(variables.names) == 0 || variables.results.all(r, variables.first.all(c, c.?resources.?claims.orValue([]).exists(u, u.name in variables.names && u.?request.orValue("") in ["", r.request.split("/")[0]])))
      messageExpression: |-
        "a container could start before claim " + string(dyn(params).metadata.name) + " is attached; list the claim in the pod's first init container, or in every container if it has none"
{{- end }}
