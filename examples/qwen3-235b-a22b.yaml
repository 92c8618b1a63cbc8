# Full training of a 235B mixture on 24 nodes of 8 GPUs with 80 GB: eight generate, and sixteen train.
# Tokens and weights travel between the trainers' nodes, so give those pods RDMA, as docs/kubernetes.md shows.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: qwen3-235b-a22b}
spec:
  model: {name: Qwen/Qwen3-235B-A22B}
  data:
    train: [{path: open-r1/DAPO-Math-17k-Processed, subset: en, split: train}]
    answerField: solution
    systemPrompt: Solve the problem step by step, and put the final answer in \boxed{}.
  rewards: [{type: math}]
  rollout:
    samplesPerPrompt: 8
    maxNewTokens: 8192
    maxEpisodeTokens: 10240
    maxStaleness: 1
    timeoutSeconds: 7200
    replayRouting: true
    engineArgs: {enable_expert_parallel: true}
  training: {steps: 200, promptsPerStep: 64}
  progressDeadlineSeconds: 14400  # the first attempt downloads 470 GB
  nodePools: [{name: gpu-80gb, acceleratorMemory: 80G}]  # add a nodeSelector for yours
  producers:
    replicas: 8
    gpus: 8
    pool: gpu-80gb
    parallelism: {tensor: 8}
    resources: {requests: {cpu: 32, memory: 640Gi}}
    sharedMemory: 128Gi  # weights only pass through the object store, which would otherwise fill with old ones
  consumers:
    replicas: 16
    gpus: 8
    pool: gpu-80gb
    parallelism: {pipeline: 4, expert: 32, sequence: 2}  # a rank has 4 of a layer's 128 experts, and gathers none
    resources: {requests: {cpu: 32, memory: 448Gi}}
  driver: {resources: {requests: {cpu: 4, memory: 32Gi}}, sharedMemory: 16Gi}
  storage: {persistentVolumeClaim: runs, cache: runs}
