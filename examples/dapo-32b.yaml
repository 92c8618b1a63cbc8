# DAPO on a 32B model with 128 GPUs: eight pods generate and eight train.
# The pool `h100` and the consumers' RDMA devices come from the chart's values (docs/networking.md).
# `runs` is a ReadWriteMany claim. As the cache, it lets the 16 pods share one download of 65 GB.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: dapo-32b}
spec:
  model: {name: Qwen/Qwen2.5-32B}
  data:
    train: [{path: open-r1/DAPO-Math-17k-Processed, subset: en, split: train}]
    answerField: solution
    systemPrompt: Solve the problem step by step, and put the final answer in \boxed{}.
  rewards: [{type: math}]
  algorithm: {name: dapo}
  rollout: {samplesPerPrompt: 16, maxNewTokens: 20480, maxStaleness: 2, timeoutSeconds: 7200}
  training:
    steps: 300
    promptsPerStep: 512
    updatesPerStep: 16
    schedule: {warmupSteps: 20}
    optimizer: {weightDecay: 0.1}
  producers: {replicas: 8, gpus: 8, pool: h100, parallelism: {tensor: 4}, resources: {requests: {cpu: 32, memory: 384Gi}}, sharedMemory: 128Gi}
  # Each pod shards half of the model, so no weights travel between pods.
  consumers: {replicas: 8, gpus: 8, pool: h100, parallelism: {sequence: 2, pipeline: 2, replicate: 4}, resources: {requests: {cpu: 32, memory: 192Gi}}}
  driver: {resources: {requests: {cpu: 2, memory: 16Gi}}, sharedMemory: 8Gi}
  storage: {persistentVolumeClaim: runs, cache: runs}
