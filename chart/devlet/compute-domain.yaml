# Written by dev/scripts/generate_chart.py: do not edit. templates/_domains.tpl fills in each $WORD.
apis: [dra]
resources: [channel, daemon]
mounts: []
labelsNode: true
rules:
- apiGroups: [$DRIVER]
  resources: [computedomains]
  verbs: [get, list, watch]
objects:
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata: {name: computedomains.$DRIVER}
  spec:
    group: $DRIVER
    scope: Namespaced
    names: {kind: ComputeDomain, plural: computedomains}
    versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                numNodes: {type: integer, minimum: 0, maximum: 4096, default: 0, description: No pod starts until this many
                    nodes have joined.}
                channel:
                  type: object
                  properties:
                    resourceClaimTemplate:
                      type: object
                      properties:
                        name: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$',
                          description: 'The template to make, for the job''s pods.'}
                      required: [name]
                    allocationMode:
                      type: string
                      enum: [Single, All]
                      default: Single
                      description: Of IMEX channels.
                  required: [resourceClaimTemplate]
              required: [channel]
              x-kubernetes-validations:
              - {rule: self == oldSelf, message: a domain cannot be changed; make a new one}
            status:
              type: object
              properties:
                status:
                  type: string
                  enum: [Ready, NotReady]
                readyNodes: {type: integer, minimum: 0, maximum: 4096}
                nodes:
                  type: array
                  items:
                    type: object
                    properties:
                      name: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'}
                      index: {type: integer, minimum: 0, maximum: 4096}
                      status:
                        type: string
                        enum: [Ready, NotReady]
                      ipAddress: {type: string, maxLength: 45, pattern: '^[0-9a-f.:]+$'}
                      cliqueID: {type: string, maxLength: 63, pattern: '^[-A-Za-z0-9_.]*$'}
                      pods:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'}
                            ipAddress: {type: string, maxLength: 45, pattern: '^[0-9a-f.:]+$'}
                          required: [name, ipAddress]
                    required: [name, index, status]
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string}
                    required: [type, status]
          required: [spec]
      additionalPrinterColumns:
      - {name: Status, type: string, jsonPath: .status.status}
      - {name: Ready, type: integer, jsonPath: .status.readyNodes}
      - {name: Nodes, type: integer, jsonPath: .spec.numNodes}
      - {name: Template, type: string, jsonPath: .spec.channel.resourceClaimTemplate.name}
      - {name: Message, type: string, jsonPath: '.status.conditions[0].message'}
      - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      subresources:
        status: {}
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata: {name: computedomainmembers.$DRIVER}
  spec:
    group: $DRIVER
    scope: Namespaced
    names: {kind: ComputeDomainMember, plural: computedomainmembers}
    versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                nodeName: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'}
                ipAddress: {type: string, maxLength: 45, pattern: '^[0-9a-f.:]+$'}
                podUID: {type: string}
                cliqueID: {type: string, maxLength: 63, pattern: '^[-A-Za-z0-9_.]*$'}
                ready: {type: boolean}
              required: [nodeName, ipAddress, podUID]
          required: [spec]
      additionalPrinterColumns:
      - {name: Node, type: string, jsonPath: .spec.nodeName}
      - {name: Address, type: string, jsonPath: .spec.ipAddress}
      - {name: Ready, type: boolean, jsonPath: .spec.ready}
      - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
- apiVersion: v1
  kind: ServiceAccount
  metadata: {name: $SLUG-daemon, namespace: $NAMESPACE}
- apiVersion: rbac.authorization.k8s.io/v1
  kind: ClusterRole
  metadata: {name: $SLUG-daemon}
  rules:
  - apiGroups: [$DRIVER]
    resources: [computedomains]
    verbs: [list, watch]
- apiVersion: rbac.authorization.k8s.io/v1
  kind: ClusterRoleBinding
  metadata: {name: $SLUG-daemon}
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: $SLUG-daemon}
  subjects:
  - {kind: ServiceAccount, name: $SLUG-daemon, namespace: $NAMESPACE}
- apiVersion: rbac.authorization.k8s.io/v1
  kind: Role
  metadata: {name: $SLUG-daemon, namespace: $NAMESPACE}
  rules:
  - apiGroups: [$DRIVER]
    resources: [computedomainmembers]
    verbs: [create, patch]
- apiVersion: rbac.authorization.k8s.io/v1
  kind: RoleBinding
  metadata: {name: $SLUG-daemon, namespace: $NAMESPACE}
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: $SLUG-daemon}
  subjects:
  - {kind: ServiceAccount, name: $SLUG-daemon, namespace: $NAMESPACE}
- apiVersion: v1
  kind: PodTemplate
  metadata: {name: $SLUG-daemon, namespace: $NAMESPACE}
  template:
    metadata:
      labels: {app.kubernetes.io/name: $SLUG-daemon}
    spec:
      serviceAccountName: $SLUG-daemon
      enableServiceLinks: false
      containers:
      - name: daemon
        args: [run, --program=daemon]
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        - {name: DEVLET_CONFIG, value: /etc/devlet/devlet.yaml}
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        - name: POD_UID
          valueFrom:
            fieldRef: {fieldPath: metadata.uid}
        - {name: COMPUTE_DOMAIN_DRIVER, value: $DRIVER}
        resources:
          requests: {cpu: 10m, memory: 64Mi}
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
          seccompProfile: {type: RuntimeDefault}
          runAsUser: 0
          runAsGroup: 0
          seLinuxOptions: {type: spc_t}
        image: $IMAGE
        volumeMounts:
        - {name: config, mountPath: /etc/devlet, readOnly: true}
      priorityClassName: system-node-critical
      tolerations:
      - {operator: Exists}
      volumes:
      - name: config
        configMap: {name: $RELEASE}
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicy
  metadata: {name: $SLUG-daemon}
  spec:
    failurePolicy: Fail
    matchConstraints:
      resourceRules:
      - apiGroups: [$DRIVER]
        apiVersions: ['*']
        operations: [CREATE, UPDATE]
        resources: [computedomainmembers]
    matchConditions:
    - {name: daemon, expression: 'request.userInfo.username.endsWith(":$SLUG-daemon")'}
    validations:
    - {expression: '[object, oldObject].all(each, each == null || each.spec.nodeName == request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue(""))',
      message: a daemon may register only the node that it runs on}
    - {expression: '[object, oldObject].all(each, each == null || request.userInfo.extra[?"authentication.kubernetes.io/pod-name"][0].orValue("").startsWith("domain-"
        + dyn(each).metadata.labels["$DRIVER/domain"] + "-") && each.metadata.name.startsWith(dyn(each).metadata.labels["$DRIVER/domain"]))',
      message: a daemon may register only in its own domain}
    - {expression: 'object.spec.podUID == request.userInfo.extra[?"authentication.kubernetes.io/pod-uid"][0].orValue("")',
      message: a daemon may register only its own pod}
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicyBinding
  metadata: {name: $SLUG-daemon}
  spec:
    policyName: $SLUG-daemon
    validationActions: [Deny]
- apiVersion: v1
  kind: ServiceAccount
  metadata: {name: $SLUG-controller, namespace: $NAMESPACE}
- apiVersion: rbac.authorization.k8s.io/v1
  kind: ClusterRole
  metadata: {name: $SLUG-controller}
  rules:
  - apiGroups: [$DRIVER]
    resources: [computedomains]
    verbs: [list, watch, patch]
  - apiGroups: [$DRIVER]
    resources: [computedomains/status]
    verbs: [patch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, list, watch, create, delete]
  - apiGroups: ['']
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: ['']
    resources: [pods]
    verbs: [list, watch]
- apiVersion: rbac.authorization.k8s.io/v1
  kind: ClusterRoleBinding
  metadata: {name: $SLUG-controller}
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: $SLUG-controller}
  subjects:
  - {kind: ServiceAccount, name: $SLUG-controller, namespace: $NAMESPACE}
- apiVersion: rbac.authorization.k8s.io/v1
  kind: Role
  metadata: {name: $SLUG-controller, namespace: $NAMESPACE}
  rules:
  - apiGroups: [$DRIVER]
    resources: [computedomainmembers]
    verbs: [list, watch, delete]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get, list, watch, create, delete]
  - apiGroups: ['']
    resources: [secrets]
    verbs: [create]
  - apiGroups: ['']
    resources: [podtemplates]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch]
- apiVersion: rbac.authorization.k8s.io/v1
  kind: RoleBinding
  metadata: {name: $SLUG-controller, namespace: $NAMESPACE}
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: $SLUG-controller}
  subjects:
  - {kind: ServiceAccount, name: $SLUG-controller, namespace: $NAMESPACE}
- apiVersion: apps/v1
  kind: Deployment
  metadata: {name: $SLUG-controller, namespace: $NAMESPACE}
  spec:
    replicas: 1
    selector:
      matchLabels: {app.kubernetes.io/name: $SLUG-controller}
    template:
      metadata:
        labels: {app.kubernetes.io/name: $SLUG-controller}
      spec:
        serviceAccountName: $SLUG-controller
        enableServiceLinks: false
        containers:
        - name: controller
          args: [run, --program=controller, '--listen=:8080']
          env:
          - name: NODE_NAME
            valueFrom:
              fieldRef: {fieldPath: spec.nodeName}
          - {name: DEVLET_CONFIG, value: /etc/devlet/devlet.yaml}
          - name: POD_IP
            valueFrom:
              fieldRef: {fieldPath: status.podIP}
          - name: POD_UID
            valueFrom:
              fieldRef: {fieldPath: metadata.uid}
          - {name: COMPUTE_DOMAIN_DRIVER, value: $DRIVER}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
            runAsUser: 65534
            runAsGroup: 65534
            runAsNonRoot: true
            readOnlyRootFilesystem: true
          ports:
          - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            initialDelaySeconds: 20
            failureThreshold: 3
          image: $IMAGE
          volumeMounts:
          - {name: config, mountPath: /etc/devlet, readOnly: true}
        priorityClassName: system-cluster-critical
        nodeSelector: {kubernetes.io/os: linux}
        volumes:
        - name: config
          configMap: {name: $RELEASE}
