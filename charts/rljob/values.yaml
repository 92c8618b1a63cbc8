# docs/administration.md explains each of these.

# Where `make images REGISTRY=...` pushed the images. Their tag is the chart's version, so they follow an upgrade.
registry: ""

# The operator's own pods. `image` names another image than the registry's.
image: ""
replicas: 2
# With `auto`, there is none on a cluster of one node, which it would keep from being drained.
podDisruptionBudget: {enabled: auto}
imagePullPolicy: IfNotPresent
imagePullSecrets: []
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
affinity: {}
podAnnotations: {}
podSecurityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, seccompProfile: {type: RuntimeDefault}}

# Confines the operator, and its rights, to these namespaces. Empty means all.
namespaces: []

# Node pools for every job, which a role names in `pool`.
nodePools: []
#  - name: h100
#    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
#    topology: {required: cloud.google.com/gce-topology-block}
#  - name: dra
#    deviceClass: gpu.nvidia.com
#  - name: spot
#    nodeSelector: {cloud.google.com/gke-spot: "true"}
#    spot: true
allowJobNodePools: true

# What lies under every job's spec.
defaults:
  # Another image than the registry's.
  image: ""
  # The Kueue LocalQueue, in each job's namespace, of a job that names none. Jobs can then not autoscale.
  queue: ""
  hub: {}
  #  tokenSecret: hub     # a Secret in the job's namespace, with the key `token`
  #  mirror: https://hub.example.com
  #  cache: models        # a ReadWriteMany claim in the job's namespace
  env: []
  envFrom: []
  podTemplate: {}
  # pool, resources, sharedMemory and podTemplate for each of driver, head, producers and consumers.
  # reference, critic, teacher, visionEncoder and rewards may have their own, and otherwise have the consumers'.
  roles: {}
  # Requests that nothing sets follow from the preflight's estimate. Turn diskInQueues on once every ClusterQueue
  # covers ephemeral-storage.
  requestsFromEstimate: {memory: true, disk: true, diskInQueues: false}

# What a job may ask for beyond `defaults`. docs/security.md explains these. In a list, * stands for any text.
guardRails:
  serviceAccounts: []
  allowTokens: false
  hostPaths: []
  # Kinds of volume that reach past the namespace's claims, such as nfs.
  volumeTypes: []
  capabilities: []
  allowRoot: false
  allowHostNetwork: false
  allowPrivileged: false
  # GPUs and other devices for the driver and Ray's head.
  allowDriverDevices: false
  # A storage.path that does not begin with the job's namespace.
  allowAnyStoragePath: false
  storageUris: ["*"]
  images: ["*"]
  secrets: ["*"]
  # No rail holds in these.
  exemptNamespaces: []

networkPolicy:
  enabled: true
  # NetworkPolicy peers besides the operator that may read a driver's /metrics and /status.
  statusReaders: []
  #  - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

# The service that makes a pod for each episode of a job with agent.container.
containers:
  enabled: false
  maxPerJob: 256
  # Such as gvisor or kata. Without one, the pods share their node's kernel.
  runtimeClassName: ""
  # A pod starts only once it has seen that its NetworkPolicy is enforced.
  checkIsolation: true
  # What a pod that asks for a network may reach: DNS and the internet, but no private or metadata address.
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, 169.254.0.0/16, 168.63.129.16/32]
  # A strategic merge patch for every such pod, as for a nodeSelector. Its container is named `main`.
  podTemplate: {}

# How often each running job's progress is read.
pollSeconds: 5

# Cluster-wide objects. Turn crds and userRoles off in any second release.
crds: {enabled: true}
# Lets the holders of Kubernetes' view, edit and admin roles see and manage RLJobs and RLProfiles.
userRoles: {enabled: true}
# Refuses an unknown pool, a job with no run folder, and the plainest breaches of guardRails, at `kubectl apply`.
admissionPolicy: {enabled: true}

# What `helm test` runs: examples/hello.yaml, with `spec` merged over its own, as in {model: {name: /storage/tiny}}.
# The namespace is the first of `namespaces` if left empty, or else the release's.
tests: {namespace: "", spec: {}}

# docs/monitoring.md explains these.
monitoring:
  # PodMonitors and alerts. `auto` makes them where the Prometheus operator's CRDs are installed.
  enabled: auto
  # Prometheus's pods in this namespace may pass each job's NetworkPolicy.
  prometheusNamespace: monitoring
  # What your Prometheus selects monitors and rules by. kube-prometheus-stack wants `release: ITS-RELEASE`.
  labels: {}
  interval: 15s
  alerts:
    enabled: true
    labels: {}
    # By name, as in `RLJobStalled: {for: 1h}` or `RLJobEntropyCollapsed: {enabled: false}`.
    overrides: {}
    # Where docs/runbook.md can be read. With it, each alert has a runbook_url.
    runbookUrl: ""
  # ConfigMaps for Grafana's sidecar. `auto` makes them together with the PodMonitors.
  dashboards: {enabled: auto, namespace: "", labels: {grafana_dashboard: "1"}, annotations: {}}
