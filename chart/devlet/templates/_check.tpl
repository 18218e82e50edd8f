{{- /*
Refuses values whose generated objects would be wrong for this release. Takes the root and the parsed `generated.text`.
The checksum catches a mistake, such as an edit of the config that its admission policies would not follow. It is not a
defence: whoever can set the values can already install anything.
*/}}
{{- define "devlet.check" }}
{{- $root := index . 0 }}
{{- $generated := index . 1 }}
{{- $values := $root.Values }}
{{- $options := $generated.options | default dict }}
{{- $problems := list }}
{{- $command := printf "devlet manifests --helm-values --config devlet.yaml --name %s --namespace %s" $root.Release.Name $root.Release.Namespace }}

{{- if ne (toString $generated.version) $root.Chart.AppVersion }}
  {{- $problems = append $problems (printf "they were written by devlet %v" $generated.version) }}
{{- end }}
{{- if ne (toString $generated.name) $root.Release.Name }}
  {{- $problems = append $problems (printf "they are for the release name %v" $generated.name) }}
{{- end }}
{{- if ne (toString $generated.namespace) $root.Release.Namespace }}
  {{- $problems = append $problems (printf "they are for the namespace %v" $generated.namespace) }}
{{- end }}

{{- /* Without a cluster, as under `helm template`, this list is empty and nothing is checked. */}}
{{- $served := list }}
{{- range list "v1" "v1beta2" "v1beta1" "v1alpha3" }}
  {{- if $root.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s/DeviceClass" .) }}
    {{- $served = append $served . }}
  {{- end }}
{{- end }}
{{- if and $served $generated.resourceApi (not (has $generated.resourceApi $served)) }}
  {{- $problems = append $problems (printf "the cluster does not serve resource.k8s.io/%s" $generated.resourceApi) }}
{{- end }}
{{- with without (list (first $served | default $generated.resourceApi | default "v1")) "v1" }}
  {{- $command = printf "%s --resource-api %s" $command (first .) }}
{{- end }}

{{- /* The chart cannot act on the command's inputs. If one is also set as a value, the two must agree. */}}
{{- $flags := dict "api" "--api" "preset" "--preset" "kubeletDir" "--kubelet-dir" "devicePluginDir" "--device-plugin-dir" "cdiDir" "--cdi-dir" "disks" "--disks" "clusterView" "--cluster-view" }}
{{- range $key, $flag := $flags }}
  {{- $value := get $values $key }}
  {{- if and $value (ne (toString $value | clean) (get $options $key | toString)) }}
    {{- $problems = append $problems (printf "the value %s differs from the %s that they were written with" $key $flag) }}
  {{- end }}
  {{- with $value | default (get $options $key) }}
    {{- $command = printf "%s %s" $command (has $key (list "disks" "clusterView") | ternary $flag (printf "%s %v" $flag .)) }}
  {{- end }}
{{- end }}
{{- range $key, $flag := dict "rollingConfig" "--rolling-config" "noNamespace" "--no-namespace" }}
  {{- if get $options $key }}
    {{- $command = printf "%s %s" $command $flag }}
  {{- end }}
{{- end }}
{{- $files := dict }}
{{- range $name, $text := $values.files | default dict }}
  {{- $_ := set $files (toString $name) $text }}
{{- end }}
{{- with $values.config }}
  {{- $_ := set $files "devlet.yaml" . }}
{{- end }}
{{- range $name, $text := $files }}
  {{- if ne (toString $text | sha256sum) (get ($generated.fileChecksums | default dict) $name) }}
    {{- $key := eq $name "devlet.yaml" | ternary "config" "files" }}
    {{- $problems = append $problems (printf "the value %s differs from the %s that they were written from (remove that value)" $key $name) }}
  {{- end }}
{{- end }}
{{- if $values.driverNeeds }}
  {{- $problems = append $problems "the value driverNeeds has no effect (remove it, and ask for the same in the driver's manifests())" }}
{{- end }}

{{- if not $generated }}
  {{- $problems = list "the value generated is missing, or has been edited" }}
{{- end }}
{{- with $problems }}
  {{- fail (printf "the chart cannot use these values: %s. With devlet %s, run\n\n  %s > devlet-values.yaml\n\nand give Helm '--values devlet-values.yaml'. To remove a value, upgrade without --reuse-values. If devlet is not installed, run the image of that version: replace the word devlet with\n\n  docker run --rm --volume \"$PWD:/config:ro\" --workdir /config IMAGE" (join "; " .) $root.Chart.AppVersion $command) }}
{{- end }}
{{- end }}
