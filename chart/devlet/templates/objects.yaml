{{- /*
Prints the objects that `devlet manifests --helm-values` has made (src/devlet/deploy/output.py), and adds the pod settings
from values.yaml. The objects contain text from a config, so they must never go through `tpl` or a text substitution.
*/}}
{{- $generated := dict }}
{{- with kindIs "map" .Values.generated | ternary .Values.generated dict }}
  {{- if eq (toString .text | sha256sum) (toString .checksum) }}
    {{- $generated = fromYaml .text }}
  {{- end }}
{{- end }}
{{- include "devlet.check" (list . $generated) }}
{{- $image := required "say which image has devlet, like --set image=example.com/devlet:1" .Values.image }}

{{- range $generated.objects }}
  {{- $text := .yaml }}
  {{- $object := fromYaml $text }}
  {{- if .runsDevlet }}
    {{- $template := ($object.spec | default $object).template }}
    {{- range $template.spec.containers | concat ($template.spec.initContainers | default list) }}
      {{- $_ := set . "image" (.image | default $image) }}
    {{- end }}
    {{- with $.Values.imagePullSecrets }}
      {{- $_ := set $template.spec "imagePullSecrets" (concat ($template.spec.imagePullSecrets | default list) . | uniq) }}
    {{- end }}
    {{- if and (eq $object.kind "DaemonSet") (eq $object.metadata.name $.Release.Name) (eq $object.metadata.namespace $.Release.Namespace) }}
      {{- include "devlet.agentSettings" (list $.Values $template) }}
    {{- end }}
    {{- $text = toYaml $object }}
  {{- end }}
  {{- /* Helm deletes these words from whatever a template prints (pkg/engine/engine.go). JSON escapes the brackets. */}}
  {{- if contains "<no value>" $text }}
    {{- $text = toJson $object | replace "\u0085" "\\u0085" }}
  {{- end }}
---
{{ trimSuffix "\n" $text }}
{{- /* Helm trims the end of each document. This last line keeps that from a file whose text ends the object. */}}
# End of {{ $object.kind }}
{{- end }}
