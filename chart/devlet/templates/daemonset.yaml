{{- /* src/devlet/deploy/daemonset.py gives the reasons. */}}
{{- $folders := include "devlet.folders" . | fromJson }}
{{- $mounts := include "devlet.mounts" . | fromJsonArray }}
{{- $privileged := false }}
{{- $hostNetwork := false }}
{{- $hostPID := false }}
{{- $disks := false }}
{{- $capabilities := list }}
{{- range include "devlet.drivers" . | fromJsonArray }}
  {{- $privileged = or $privileged .privileged }}
  {{- $hostNetwork = or $hostNetwork .hostNetwork }}
  {{- $hostPID = or $hostPID .hostPID }}
  {{- $disks = or $disks .disks }}
  {{- range .capabilities }}
    {{- $capabilities = append $capabilities (upper . | trimPrefix "CAP_") }}
  {{- end }}
{{- end }}
{{- $port := 8080 }}
{{- if $hostNetwork }}
  {{- $port = add 20000 (mod (include "devlet.clusterName" . | adler32sum | int64) 10000) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
{{ include "devlet.namespaced" . }}
spec:
  selector:
    matchLabels: {{- include "devlet.labels" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ if $hostNetwork }}0{{ else }}1{{ end }}
      maxUnavailable: {{ if $hostNetwork }}1{{ else }}0{{ end }}
  template:
    metadata:
      labels: {{- include "devlet.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ quote .Release.Name }}
      automountServiceAccountToken: {{ include "devlet.rules" . | fromJsonArray | empty | not }}
      enableServiceLinks: false
      priorityClassName: {{ quote .Values.priorityClassName }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        - operator: Exists
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if $hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if $hostPID }}
      hostPID: true
      {{- end }}
      {{- if $disks }}
      initContainers:
        - name: disk-users
          image: {{ quote .Values.image }}
          args: [disk-users]
          restartPolicy: Always
          resources:
            requests: {cpu: 1m, memory: 24Mi}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [DAC_READ_SEARCH, SYS_PTRACE]}
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: spc_t}
            appArmorProfile: {type: Unconfined}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: disk-users, mountPath: /run/devlet-disk-users, readOnly: false}
            - {name: disk-users-no-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: disk-users-proc, mountPath: /host/proc, readOnly: true}
      {{- end }}
      containers:
        - name: devlet
          image: {{ required "say which image has devlet, like --set image=example.com/devlet:1" .Values.image | quote }}
          args: [run, "--listen=:{{ $port }}"]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: DEVLET_CONFIG
              value: /etc/devlet/devlet.yaml
            - name: DEVLET_HOST_ROOT
              value: /host
            - name: DEVLET_KUBELET_DIR
              value: {{ quote $folders.kubeletDir }}
            - name: DEVLET_DEVICE_PLUGIN_DIR
              value: {{ quote $folders.devicePluginDir }}
            - name: DEVLET_CDI_DIR
              value: {{ quote $folders.cdiDir }}
            {{- with .Values.api }}
            - name: DEVLET_API
              value: {{ . }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ $port }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 3
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            {{- if $privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: {{ has "SYS_ADMIN" $capabilities }}
            capabilities:
              drop: [ALL]
              {{- with $capabilities }}
              add: {{ uniq . | sortAlpha | toJson }}
              {{- end }}
            seccompProfile:
              type: RuntimeDefault
            seLinuxOptions:
              type: spc_t
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/devlet
              readOnly: true
            - name: tmp
              mountPath: /tmp
            {{- range $mounts }}
            - name: {{ quote .name }}
              mountPath: {{ quote .inside }}
              readOnly: {{ not .writable }}
              {{- if .follows }}
              mountPropagation: HostToContainer
              {{- end }}
            {{- end }}
            {{- if $disks }}
            - {name: disk-users, mountPath: /run/devlet-disk-users, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ quote .Release.Name }}
        - name: tmp
          emptyDir: {}
        {{- range $mounts }}
        - name: {{ quote .name }}
          {{- if .hides }}
          emptyDir: {}
          {{- else }}
          hostPath:
            path: {{ quote .path }}
            {{- with .type }}
            type: {{ . }}
            {{- end }}
          {{- end }}
        {{- end }}
        {{- if $disks }}
        - {name: disk-users, emptyDir: {}}
        - {name: disk-users-no-token, emptyDir: {}}
        - {name: disk-users-proc, hostPath: {path: /proc}}
        {{- end }}
