{{- $objects := list }}
{{- range include "devlet.drivers" . | fromJsonArray }}
  {{- $objects = concat $objects (.objects | default list) }}
{{- end }}
{{- range uniq ($objects | default list) }}
---
{{ toYaml . }}
{{- end }}
