{{- /* Applies the pod settings to the agent's pod template, in place. Takes the values and that template. */}}
{{- define "devlet.agentSettings" }}
{{- $values := index . 0 }}
{{- $template := index . 1 }}
{{- range $key := list "nodeSelector" "affinity" "priorityClassName" }}
  {{- $_ := unset $template.spec $key }}
  {{- with get $values $key }}
    {{- $_ := set $template.spec $key . }}
  {{- end }}
{{- end }}
{{- /* `helm upgrade --reuse-values` can leave out this chart's defaults, so only an empty list removes the toleration. */}}
{{- if kindIs "slice" $values.tolerations }}
  {{- $_ := set $template.spec "tolerations" $values.tolerations }}
{{- end }}
{{- $_ := set (first $template.spec.containers) "resources" ($values.resources | default dict) }}
{{- range $key, $value := $values.podLabels }}
  {{- if hasKey $template.metadata.labels $key }}
    {{- fail (printf "podLabels cannot set %s, by which the DaemonSet selects its pods; remove it" $key) }}
  {{- end }}
  {{- $_ := set $template.metadata.labels $key $value }}
{{- end }}
{{- /* The template's own annotations hold the drivers' files, so they win. */}}
{{- with $values.podAnnotations }}
  {{- $_ := set $template.metadata "annotations" (merge ($template.metadata.annotations | default dict) .) }}
{{- end }}
{{- end }}
