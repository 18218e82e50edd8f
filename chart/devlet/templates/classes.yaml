{{- /* A DeviceClass is the same in all of these. The newest that the cluster has wins. */}}
{{- $version := "v1" }}
{{- range list "v1alpha3" "v1beta1" "v1beta2" "v1" }}
  {{- if $.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s/DeviceClass" .) }}
    {{- $version = . }}
  {{- end }}
{{- end }}

{{- $classes := dict }}
{{- $extended := dict }}
{{- $drivers := include "devlet.drivers" . | fromJsonArray }}
{{- range $driver := $drivers }}
  {{- $given := .extended | default dict }}
  {{- range $resource, $name := $given }}
    {{- if eq $version "v1alpha3" }}
      {{- fail "extendedResources needs Kubernetes 1.34; remove the key" }}
    {{- end }}
    {{- if and $driver.resources (not (has $resource $driver.resources)) }}
      {{- fail (printf "extendedResources names %s, which is no resource of %s" $resource $driver.name) }}
    {{- end }}
    {{- $parts := splitList "/" $name }}
    {{- range $drivers }}
      {{- $serves := or (eq .name $driver.name) (not .resources) (has (last $parts) (.resources | default list)) }}
      {{- if and (has "device-plugin" .apis) (eq .domain (first $parts)) $serves }}
        {{- fail (printf "extendedResources gives %s to DRA, but %s serves %s through the Device Plugin API; set 'api: dra' there, or choose a name in another domain" $name .name .domain) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range has "dra" .apis | ternary (.resources | default (prepend (keys $given) "")) list }}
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
    {{- with get $given . }}
      {{- if ne (get $extended $name) . }}
        {{- if or (hasKey $extended $name) (has . (values $extended)) }}
          {{- fail (printf "extendedResources must pair each class with one name; keep one of those for %s or %s" $name .) }}
        {{- end }}
        {{- $_ := set $extended $name . }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $name, $selector := $classes }}
---
apiVersion: resource.k8s.io/{{ $version }}
kind: DeviceClass
{{ include "devlet.clusterWide" (list $ $name) }}
spec:
  {{- with get $extended $name }}
  extendedResourceName: {{ quote . }}
  {{- end }}
  selectors:
    - cel:
        expression: {{ quote $selector }}
{{- end }}
