{{- /* The host folders, as JSON: the preset's, under the values'. */}}
{{- define "devlet.folders" }}
{{- $standard := dict "kubeletDir" "/var/lib/kubelet" "devicePluginDir" "/var/lib/kubelet/device-plugins" "cdiDir" "/var/run/cdi" }}
{{- $folders := get (.Files.Get "presets.yaml" | fromYaml) .Values.preset | default dict }}
{{- range $key, $path := $standard }}
  {{- $_ := set $folders $key (get $.Values $key | default (get $folders $key) | default $path | clean) }}
{{- end }}
{{- $_ := merge $folders (dict "nriDir" "/var/run/nri" "netnsDir" "/var/run/netns") }}
{{- /* With the host's /var, the pod has its link from /var/run to /run, and nothing can be mounted through that. */}}
{{- range include "devlet.drivers" . | fromJsonArray }}
  {{- range .mounts }}
    {{- if has (include "devlet.inside" .) (list "/host" "/host/var") }}
      {{- range list "cdiDir" "nriDir" "netnsDir" }}
        {{- $_ := set $folders . (regexReplaceAll "^/var/run/" (get $folders .) "/run/") }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $folders }}
{{- end }}

{{- define "devlet.inside" }}
{{- .containerPath | default (print "/host" .hostPath) | clean }}
{{- end }}

{{- /* Not empty if the first path is the second, or below it. */}}
{{- define "devlet.within" }}
{{- if hasPrefix (print (index . 1 | trimSuffix "/") "/") (print (index . 0) "/") }}true{{ end }}
{{- end }}

{{- /* The fewest mounts, as JSON, by the rules of src/devlet/deploy/mounts.py. */}}
{{- define "devlet.mounts" }}
{{- $folders := include "devlet.folders" . | fromJson }}
{{- $drivers := include "devlet.drivers" . | fromJsonArray }}
{{- $asked := list
  (dict "hostPath" $folders.devicePluginDir "type" "Directory")
  (dict "hostPath" (print $folders.kubeletDir "/plugins_registry") "type" "Directory" "readOnly" true)
  (dict "hostPath" (print $folders.kubeletDir "/pod-resources") "type" "Directory" "readOnly" true)
  (dict "hostPath" (print $folders.kubeletDir "/plugins/_devlet") "type" "DirectoryOrCreate")
}}
{{- $changing := list "/dev" "/sys" $folders.kubeletDir }}
{{- range $drivers }}
  {{- /* Another plugin's config can make a driver of each resource. */}}
  {{- range .names | default (list .name) }}
    {{- $asked = append $asked (dict "hostPath" (print $folders.kubeletDir "/plugins/" .) "type" "DirectoryOrCreate") }}
  {{- end }}
  {{- if has "dra" .apis }}
    {{- $asked = append $asked (dict "hostPath" (print $folders.kubeletDir "/plugins_registry")) }}
    {{- $asked = append $asked (dict "hostPath" $folders.cdiDir "type" "DirectoryOrCreate") }}
  {{- end }}
  {{- if .attaches }}
    {{- range list $folders.nriDir $folders.netnsDir }}
      {{- $asked = append $asked (dict "hostPath" . "readOnly" true "type" "DirectoryOrCreate") }}
    {{- end }}
    {{- $changing = append $changing $folders.netnsDir }}
  {{- end }}
{{- end }}
{{- $asked = concat $asked (list (dict "hostPath" "/sys/fs/cgroup" "readOnly" true) (dict "hostPath" "/var/log/containers" "readOnly" true)) }}
{{- range $drivers }}
  {{- $asked = concat $asked (.mounts | default list) }}
{{- end }}

{{- $merged := dict }}
{{- range $asked }}
  {{- $inside := include "devlet.inside" . }}
  {{- $path := clean .hostPath }}
  {{- $first := get $merged $inside | default (dict "path" $path "inside" $inside "type" .type "underRoot" (eq $inside (print "/host" $path | clean))) }}
  {{- if ne $first.path $path }}
    {{- fail (printf "%s and %s would both be mounted at %s; change driverNeeds" $first.path $path $inside) }}
  {{- end }}
  {{- $_ := set $merged $inside (set $first "writable" (or $first.writable (not .readOnly))) }}
{{- end }}

{{- if not (hasKey $merged "/host") }}
  {{- range $path := list "/dev/shm" $folders.kubeletDir }}
    {{- $inside := print "/host" $path | clean }}
    {{- range $outer := values $merged }}
      {{- if and (not (hasKey $merged $inside)) $outer.underRoot (include "devlet.within" (list $path $outer.path)) }}
        {{- $_ := set $merged $inside (dict "path" $path "inside" $inside "underRoot" true "writable" true "hides" true) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $mounts := list }}
{{- range $inner := $merged }}
  {{- $covered := false }}
  {{- /* A folder comes before those inside it, so a mask undoes what the mounts around it show. */}}
  {{- range $outer := $merged }}
    {{- if and (ne $outer.inside $inner.inside) $outer.underRoot $inner.underRoot (include "devlet.within" (list $inner.path $outer.path)) }}
      {{- $covered = and (not $outer.hides) (not $inner.hides) (or $covered $outer.writable (not $inner.writable)) }}
    {{- end }}
  {{- end }}
  {{- range $changing }}
    {{- if and (not $inner.hides) (or (include "devlet.within" (list $inner.path .)) (include "devlet.within" (list . $inner.path))) }}
      {{- $_ := set $inner "follows" true }}
    {{- end }}
  {{- end }}
  {{- if not $covered }}
    {{- $mounts = append $mounts (set $inner "name" (include "devlet.slug" $inner.inside)) }}
  {{- end }}
{{- end }}
{{- toJson $mounts }}
{{- end }}
