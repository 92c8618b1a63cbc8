# Generated from the code by `python hack/generate.py`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rltransfers.rljob.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: rljob.dev
  scope: Namespaced
  names:
    kind: RLTransfer
    listKind: RLTransferList
    plural: rltransfers
    singular: rltransfer
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Job
      type: string
      jsonPath: .spec.job
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
    schema:
      openAPIV3Schema:
        type: object
        description: A short-lived pod through which `kubectl rljob` copies files. The plugin makes and removes it.
        required:
        - spec
        x-kubernetes-validations:
        - rule: self.metadata.name in ['rljob-transfer-0', 'rljob-transfer-1', 'rljob-transfer-2', 'rljob-transfer-3', 'rljob-transfer-4',
            'rljob-transfer-5', 'rljob-transfer-6', 'rljob-transfer-7', 'rljob-transfer-8', 'rljob-transfer-9', 'rljob-transfer-10',
            'rljob-transfer-11', 'rljob-transfer-12', 'rljob-transfer-13', 'rljob-transfer-14', 'rljob-transfer-15']
          message: metadata.name must be one of rljob-transfer-0 to rljob-transfer-15
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The job whose files are copied, and the fields of its spec that decide how its driver reaches them.
            properties:
              job:
                description: The job's name, or NAME.profile for an RLProfile. It need not exist.
                maxLength: 253
                pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                type: string
              labels:
                additionalProperties:
                  type: string
                default: {}
                description: The job's labels, which reach its pods.
                type: object
              storage:
                description: Where the run folder is. A job on a cluster needs a claim or a URL.
                properties:
                  persistentVolumeClaim:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A claim, mounted at `/storage`. It must be ReadWriteMany unless all pods share a node.
                  uri:
                    maxLength: 1024
                    pattern: ^[a-z][a-z0-9+]*://.+$
                    type: string
                    description: An fsspec URL such as `s3://bucket/runs`, in place of a claim.
                  path:
                    maxLength: 512
                    minLength: 1
                    type: string
                    description: The run folder within the claim or under the URL. `NAMESPACE/NAME` if left out. It must begin
                      with `NAMESPACE/`, unless the chart allows any.
                  cache:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A claim for hub downloads, which the namespace's pods and jobs share. Without it each pod
                      downloads the model.
                type: object
                x-kubernetes-validations:
                - message: set persistentVolumeClaim or uri, not both
                  rule: '!(has(self.persistentVolumeClaim) && has(self.uri))'
                - message: path must be relative, with no '..' in it
                  rule: '!has(self.path) || !(self.path.startsWith(''/'') || (''/'' + self.path + ''/'').contains(''/../''))'
              driver:
                description: Where pods of one kind run, and with what.
                properties:
                  pool:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                  resources:
                    description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                      or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators come
                      from `gpus`.
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: What the container may not exceed.
                        type: object
                    type: object
                  sharedMemory:
                    maxLength: 32
                    minimum: 0
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the memory
                      limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate if `resources`
                      has no memory.'
                  podTemplate:
                    type: object
                    description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                default: {}
              nodePools:
                default: []
                items:
                  description: A named kind of node.
                  properties:
                    name:
                      description: What a role's `pool` refers to.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    nodeSelector:
                      additionalProperties:
                        type: string
                      default: {}
                      description: Labels that the nodes have.
                      type: object
                    tolerations:
                      default: []
                      description: Taints that the nodes have.
                      items:
                        description: 'A toleration: a taint that does not keep pods off a node.'
                        properties:
                          key:
                            type: string
                            description: The taint's key. Every key if left out.
                          operator:
                            enum:
                            - Equal
                            - Exists
                            type: string
                            description: '`Equal` compares the value too, and is assumed if left out.'
                          value:
                            type: string
                            description: The taint's value.
                          effect:
                            enum:
                            - NoSchedule
                            - PreferNoSchedule
                            - NoExecute
                            type: string
                            description: The taint's effect. Every effect if left out.
                          tolerationSeconds:
                            type: integer
                            description: How long a pod stays on a node with a `NoExecute` taint.
                        type: object
                      maxItems: 32
                      type: array
                    accelerator:
                      default: nvidia.com/gpu
                      description: The resource that `gpus` counts, such as `amd.com/gpu` or `huawei.com/Ascend910`.
                      maxLength: 253
                      pattern: ^[a-z0-9][-.a-z0-9]*/[-._A-Za-z0-9]+$
                      type: string
                    acceleratorMemory:
                      maxLength: 32
                      minimum: 0
                      pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                      x-kubernetes-int-or-string: true
                      description: The memory of one accelerator, such as `80Gi`. With it, the preflight warns of a role that
                        cannot fit.
                    spot:
                      default: false
                      description: Spot (preemptible) nodes. Pods tolerate the clouds' spot taints, and leave a lost node
                        after 10 s, not 60.
                      type: boolean
                    topology:
                      description: 'Topology-aware scheduling by Kueue: keeps each role''s pods close together. It needs a
                        queue.'
                      properties:
                        required:
                          maxLength: 253
                          pattern: ^([a-z0-9][-.a-z0-9]*/)?[A-Za-z0-9]([-._A-Za-z0-9]*[A-Za-z0-9])?$
                          type: string
                          description: A node label, such as that of a rack. A role waits until its pods fit on nodes that
                            share its value.
                        preferred:
                          maxLength: 253
                          pattern: ^([a-z0-9][-.a-z0-9]*/)?[A-Za-z0-9]([-._A-Za-z0-9]*[A-Za-z0-9])?$
                          type: string
                          description: The same, but a role that does not fit there is spread over the next wider level.
                      type: object
                      x-kubernetes-validations:
                      - message: set either required or preferred
                        rule: has(self.required) != has(self.preferred)
                    deviceClass:
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                      description: 'Dynamic resource allocation (DRA): a DeviceClass such as `gpu.nvidia.com`. A pod then
                        claims `gpus` devices of it, in place of the resource `accelerator`. It needs Kubernetes 1.34.'
                    resourceClaimTemplate:
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                      description: The same with a ResourceClaimTemplate for one accelerator, in the job's namespace. A pod
                        gets `gpus` claims.
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set deviceClass or resourceClaimTemplate, not both
                    rule: '!(has(self.deviceClass) && has(self.resourceClaimTemplate))'
                maxItems: 16
                type: array
              scheduling:
                description: How the job competes for nodes.
                properties:
                  queue:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A Kueue LocalQueue. The job's Ray cluster waits there until it is admitted. The chart's if
                      left out.
                  priorityClassName:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The PriorityClass of every pod, which Kueue uses too.
                type: object
                default: {}
              image:
                maxLength: 1024
                pattern: ^\S+$
                type: string
                description: The job's image.
              env:
                default: []
                items:
                  description: An environment variable, as in a container.
                  properties:
                    name:
                      description: Its name.
                      maxLength: 253
                      minLength: 1
                      type: string
                    value:
                      type: string
                      description: Its value.
                    valueFrom:
                      type: object
                      description: 'Where its value comes from, such as `secretKeyRef: {name: hub, key: token}`.'
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set value or valueFrom, not both
                    rule: '!(has(self.value) && has(self.valueFrom))'
                maxItems: 256
                type: array
              envFrom:
                default: []
                description: The job's Secrets and ConfigMaps.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 32
                type: array
              podTemplate:
                type: object
                description: The job's patch for every pod.
                x-kubernetes-preserve-unknown-fields: true
            required:
            - job
            - storage
            type: object
          status:
            description: Whether the transfer's pod can be used.
            properties:
              phase:
                description: '`Ready` once the pod runs.'
                enum:
                - Pending
                - Ready
                - Failed
                type: string
              message:
                description: What it waits for, or why it failed.
                type: string
              folder:
                description: The job's run folder, as the pod sees it.
                type: string
            type: object
