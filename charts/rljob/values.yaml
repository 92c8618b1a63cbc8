# docs/administration.md explains each of these.

# The operator's own pod. `make images` builds and pushes its image and the runtime's.
image: rljob-operator:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
priorityClassName: ""

# Confines the operator, and its rights, to these namespaces. Empty means all.
namespaces: []

# Node pools for every job, which a role names in `pool`.
nodePools: []
#  - name: h100
#    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
#    topology: {required: cloud.google.com/gce-topology-block}
#  - name: spot
#    nodeSelector: {cloud.google.com/gke-spot: "true"}
#    spot: true
allowJobNodePools: true

# What lies under every job's spec.
defaults:
  image: rljob-runtime:0.1.0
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
# Refuses an unknown pool, or a job with no run folder, at `kubectl apply`.
admissionPolicy: {enabled: true}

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
  # ConfigMaps for Grafana's sidecar. `auto` makes them together with the PodMonitors.
  dashboards: {enabled: auto, namespace: "", labels: {grafana_dashboard: "1"}, annotations: {}}
