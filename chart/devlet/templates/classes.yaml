{{- /* A DeviceClass is the same in all of these. The newest that the cluster has wins. */}}
{{- $version := "v1" }}
{{- range list "v1beta1" "v1beta2" "v1" }}
  {{- if $.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s/DeviceClass" .) }}
    {{- $version = . }}
  {{- end }}
{{- end }}

{{- $classes := dict }}
{{- range $driver := include "devlet.drivers" . | fromJsonArray }}
  {{- range has "dra" .apis | ternary (.resources | default (list "")) list }}
    {{- $name := $driver.name }}
    {{- $selector := printf "device.driver == %s" (toJson $driver.name) }}
    {{- if . }}
      {{- $valid := regexMatch "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$" . }}
      {{- $name = printf "%s.%s" ($valid | ternary . (include "devlet.slug" .)) $driver.name }}
      {{- $selector = printf "%s && device.attributes[%s].resource == %s" $selector (toJson $driver.name) (toJson .) }}
    {{- end }}
    {{- if ne (get $classes $name | default $selector) $selector }}
      {{- fail (printf "two DeviceClasses would be named %s; rename a driver or a resource" $name) }}
    {{- end }}
    {{- $_ := set $classes $name $selector }}
  {{- end }}
{{- end }}

{{- range $name, $selector := $classes }}
---
apiVersion: resource.k8s.io/{{ $version }}
kind: DeviceClass
{{ include "devlet.clusterWide" (list $ $name) }}
spec:
  selectors:
    - cel:
        expression: {{ quote $selector }}
{{- end }}
