{{- /* What each entry of the config needs, as JSON: the chart's stand-in for the drivers' manifests(). */}}
{{- define "devlet.drivers" }}
{{- $text := .Values.config }}
{{- $config := fromYaml $text }}
{{- $drivers := list }}
{{- if not $text }}
  {{- /* Under `helm lint` this only warns. */}}
  {{- $_ := required "give devlet's config file, with --set-file config=devlet.yaml" $text }}
{{- else if hasKey $config "drivers" }}
  {{- range $config.drivers }}
    {{- $drivers = append $drivers (include "devlet.entry" (list $ .) | fromJson) }}
  {{- end }}
{{- else }}
  {{- $drivers = list (include "devlet.imported" (list $ $config) | fromJson) }}
{{- end }}
{{- range $drivers }}
  {{- if or $.Values.disks .disks }}
    {{- $_ := set . "disks" true }}
    {{- $_ := set . "mounts" (concat .mounts (include "devlet.toSee" (list "/dev" "/sys" "/run/udev/data") | fromJsonArray)) }}
    {{- $_ := set . "rules" (concat (.rules | default list) (list
      (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "get"))
      (dict "apiGroups" (list "") "resources" (list "persistentvolumes") "verbs" (list "get"))
      (dict "apiGroups" (list "storage.k8s.io") "resources" (list "volumeattachments") "verbs" (list "list" "watch"))
    )) }}
  {{- end }}
{{- end }}
{{- toJson $drivers }}
{{- end }}

{{- define "devlet.entry" }}
{{- $root := index . 0 }}
{{- $entry := index . 1 }}
{{- $type := required "an entry of the config has no 'type'" $entry.type | toString }}
{{- $paths := list "/dev" "/sys" }}
{{- $needs := dict }}
{{- $parts := list }}
{{- if eq $type "mock" }}
  {{- $paths = list "/dev" }}
{{- else if eq $type "host" }}
  {{- range $entry.resources }}
    {{- range (kindIs "slice" . | ternary . (list .)) }}
      {{- range concat (kindIs "slice" .path | ternary .path (list .path)) (.group | default list) (.mounts | default list) | compact }}
        {{- $paths = append $paths (kindIs "map" . | ternary . (dict "path" .)).path }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- else if eq $type "volumes" }}
  {{- $needs = dict "name" "volumes.brightbox.com" "disks" true "requiresAllowedNamespaces" true }}
  {{- $paths = concat $paths (list "/run/udev/data" (printf "%s/*" ($entry.directory | default "/dev/disk/by-id"))) }}
{{- else if eq $type "network" }}
  {{- $resources := concat (keys ($entry.networks | default dict)) (keys ($entry.interfaces | default dict)) }}
  {{- if kindIs "map" $entry.inline }}
    {{- $resources = append $resources "inline" }}
  {{- end }}
  {{- $needs = dict "apis" (list "dra") "resources" $resources "mounts" (list (dict "hostPath" "/")) "attaches" true }}
  {{- $_ := merge $needs (dict "privileged" true "hostNetwork" true "hostPID" true) }}
{{- else if eq $type "compute-domain" }}
  {{- $needs = include "devlet.computeDomain" (list $root ($entry.name | default "" | toString)) | fromJson }}
{{- else }}
  {{- $file := regexFind "^.*\\.py:" $type | trimSuffix ":" | trimPrefix "./" }}
  {{- if and $file (not (isAbs $file)) (not (hasKey $root.Values.files $file)) }}
    {{- fail (printf "the config names %s; name it without a folder, and pass --set-file 'files.%s=%s'" $file (base $file | replace "." "\\.") $file) }}
  {{- end }}
  {{- range reverse $root.Values.driverNeeds }}
    {{- if and (eq .type $type) (or (not .name) (not $entry.name) (eq .name ($entry.name | toString))) }}
      {{- $needs = deepCopy . }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if has $type (list "mock" "host") }}
  {{- $_ := set $needs "resources" (keys ($entry.resources | default dict)) }}
  {{- range $name, $resource := eq $type "mock" | ternary $entry.resources dict }}
    {{- range keys (($resource | default dict).partitions | default dict) }}
      {{- $parts = append $parts (list $name .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $extended := $entry.extendedResources | default $entry.extended_resources | default dict }}
{{- $allowed := $entry.allowedNamespaces | default $entry.allowed_namespaces | default dict }}
{{- $named := concat (keys $extended) (keys $allowed) }}
{{- if has $type (list "mock" "host" "network") }}
  {{- $named = concat $named $needs.resources }}
{{- end }}
{{- range $parts }}
  {{- $named = append $named (last .) }}
  {{- $_ := set $needs "resources" (append $needs.resources (join "-" .)) }}
{{- end }}
{{- range $named }}
  {{- if not (regexMatch (printf "(^|[\\s{,\"'])%s[\"']?\\s*:" (regexQuoteMeta .)) $root.Values.config) }}
    {{- fail (printf "Helm reads a resource's name in the config as %s; put that name in quotes" .) }}
  {{- end }}
{{- end }}
{{- if not (hasKey $needs "mounts") }}
  {{- $_ := set $needs "mounts" (include "devlet.toSee" $paths | fromJsonArray) }}
  {{- $_ := set $needs "disks" (or $needs.disks (include "devlet.namesDisk" $paths)) }}
{{- end }}
{{- $choice := $root.Values.api | default $entry.api | default "both" }}
{{- $apis := list }}
{{- range $needs.apis | default (list "device-plugin" "dra") }}
  {{- if has $choice (list . "both") }}
    {{- $apis = append $apis . }}
  {{- end }}
{{- end }}
{{- if not $apis }}
  {{- fail (printf "%s does not serve the api %s; leave that out" $type $choice) }}
{{- end }}
{{- $name := $entry.name | default $needs.name | default "" | toString }}
{{- if and (or (has "dra" $apis) $needs.labelsNode $allowed) (not $name) }}
  {{- fail (printf "the chart cannot tell the name of %s; give it as 'name' in the config" $type) }}
{{- end }}
{{- $_ := set $needs "name" $name }}
{{- $_ := set $needs "apis" $apis }}
{{- $_ := set $needs "attaches" (and (has "dra" $apis) $needs.attaches) }}
{{- if and $extended (not (has "dra" $apis)) }}
  {{- fail (printf "extendedResources needs DRA; serve %s with 'api: dra'" $name) }}
{{- end }}
{{- $_ := set $needs "extended" $extended }}
{{- $_ := set $needs "allowed" $allowed }}
{{- $_ := set $needs "domain" ($entry.domain | default $name | toString) }}
{{- $_ := set $needs "nodeLabels" (not (empty ($entry.when | default dict).labels)) }}
{{- toJson $needs }}
{{- end }}

{{- /* The config of another plugin, which is served through the Device Plugin API alone. */}}
{{- define "devlet.imported" }}
{{- $root := index . 0 }}
{{- $config := index . 1 }}
{{- $paths := list "/dev" "/sys" }}
{{- $names := list }}
{{- $matched := list }}
{{- $keys := keys $config | toJson | lower | fromJsonArray }}
{{- if or (has "devices" $keys) (has "device" $keys) }}
  {{- /* generic-device-plugin takes its keys in any case. */}}
  {{- range regexFindAll "(?i)\"path\":\"(\\\\.|[^\"\\\\])*\"" (toJson $config) -1 }}
    {{- $paths = append $paths (printf "{%s}" . | fromJson | values | first | trim | clean) }}
  {{- end }}
  {{- $lower := include "devlet.lowerKeys" $config | fromJson }}
  {{- $devices := $lower.devices | default $lower.device }}
  {{- range ternary $devices (list) (kindIs "slice" $devices) }}
    {{- $resource := (include "devlet.lowerKeys" . | fromJson).name }}
    {{- $names = append $names (include "devlet.nameForOneResource" (list $resource ($lower.domain | default "devic.es"))) }}
  {{- end }}
{{- else if pick $config "resourceName" "numberDevicesOnNode" "deviceIDPrefix" "pluginName" }}
  {{- $paths = list "/dev" }}
  {{- $names = list (include "devlet.nameForOneResource" ($config.resourceName | default "example.com/simple-device" | splitList "/" | reverse)) }}
{{- else if not (fromYamlArray $root.Values.config | first | kindIs "map") }}
  {{- fail (printf "the config cannot be used (%s); 'devlet devices --config FILE' says more" ($config.Error | default "it lists no drivers")) }}
{{- else }}
  {{- range fromYamlArray $root.Values.config }}
    {{- $matched = append $matched (print "/dev/" (.devicematch | toString | trimPrefix "^" | replace "." "")) }}
  {{- end }}
{{- end }}
{{- if has $root.Values.api (list "dra" "both") }}
  {{- fail "the chart serves another plugin's config through device-plugin only; for DRA, see 'devlet convert'" }}
{{- end }}
{{- dict "names" ($names | default (list "smarter-devices")) "apis" (list "device-plugin") "mounts" (include "devlet.toSee" $paths | fromJsonArray) "disks" (include "devlet.namesDisk" (concat $paths $matched)) | toJson }}
{{- end }}

{{- /* Not empty if one of these paths is named like a disk, by the pattern in src/devlet/model/kube.py. */}}
{{- define "devlet.namesDisk" }}
{{- range . }}
  {{- if regexMatch `^/dev/([*?\[]|(disk|block|mapper|bsg|zvol|md)(/|$)|(sd|hd|vd|xvd|dasd)[a-z*?\[]|(nvme|ng|sg|sr|mmcblk|loop|nbd|rbd|md|dm-|zd|pmem)([0-9*?\[]|$)|cdrom)` . }}true{{ end }}
{{- end }}
{{- end }}

{{- define "devlet.lowerKeys" }}
{{- $lower := dict }}
{{- range $key, $value := . }}
  {{- $_ := set $lower (lower $key) $value }}
{{- end }}
{{- toJson $lower }}
{{- end }}

{{- /* As devlet.config.entry.name_for_one_resource. Takes a resource and a domain. */}}
{{- define "devlet.nameForOneResource" }}
{{- if not (kindIs "string" (first .)) }}
  {{- fail (printf "Helm does not read the resource's name %v as text; give it in quotes" (first .)) }}
{{- end }}
{{- $resource := first . | trim }}
{{- $name := printf "%s.%s" $resource (last .) }}
{{- if and (le (len $name) 63) (regexMatch "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$" $name) }}
  {{- $name }}
{{- else }}
  {{- include "devlet.slug" (printf "%s/%s" (last .) $resource) }}
{{- end }}
{{- end }}

{{- /* As devlet.Manifests.to_see. */}}
{{- define "devlet.toSee" }}
{{- $mounts := list }}
{{- range . }}
  {{- $parts := without (splitList "/" .) "" "." }}
  {{- $itself := printf "/%s" (join "/" $parts) }}
  {{- $fixed := regexReplaceAll "/[^/]*[*?\\[\\\\].*" $itself "" | default "/" }}
  {{- $folder := ternary (dir $itself) $fixed (eq $fixed $itself) }}
  {{- $withSecrets := list "/" "/etc" "/proc" "/run" "/var" "/var/lib" "/var/log" "/var/run" "/var/snap" }}
  {{- if has $folder $withSecrets }}
    {{- if or (ne $fixed $itself) (has $itself $withSecrets) (and (has $folder (list "/run" "/var/run")) (contains "." (base $itself))) }}
      {{- fail (printf "to see %q, the agent's pod would mount a folder that leads to other pods' secrets; name each path without a glob, move it into a folder of its own, or run the agent on the host" .) }}
    {{- end }}
    {{- $folder = $itself }}
  {{- end }}
  {{- $mounts = append $mounts (dict "hostPath" $folder "readOnly" true) }}
{{- end }}
{{- toJson $mounts }}
{{- end }}
