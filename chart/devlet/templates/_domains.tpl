{{- /* What compute-domain needs, as JSON. Takes the root and the driver's name. */}}
{{- define "devlet.computeDomain" }}
{{- $root := index . 0 }}
{{- $name := index . 1 }}
{{- if and $name (or (not (regexMatch "^[-a-z0-9]+(\\.[-a-z0-9]+)+$" $name)) (regexMatch "(^|\\.)(k8s|kubernetes)\\.io$" $name)) }}
  {{- fail (printf "%q cannot be the API group of this driver's ComputeDomains; use a name like domain.example.com" $name) }}
{{- end }}
{{- $slug := replace "." "-" $name }}
{{- if gt (len $slug) 40 }}
  {{- $slug = printf "%s-%s" (trunc 27 $slug) (sha256sum $name | trunc 12) }}
{{- end }}
{{- $text := $root.Files.Get "compute-domain.yaml" | fromYaml | toJson | replace "$DRIVER" $name | replace "$SLUG" $slug }}
{{- $text = $text | replace "$RELEASE" $root.Release.Name | replace "$NAMESPACE" $root.Release.Namespace }}
{{- $needs := replace `"$IMAGE"` (toJson $root.Values.image) $text | fromJson }}
{{- range $needs.objects }}
  {{- $template := .template | default (.spec | default dict).template }}
  {{- if and $template $root.Values.imagePullSecrets }}
    {{- $_ := set $template.spec "imagePullSecrets" $root.Values.imagePullSecrets }}
  {{- end }}
{{- end }}
{{- toJson $needs }}
{{- end }}
