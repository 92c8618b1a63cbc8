# Full training of a 30B mixture on one node of 8 GPUs with 80 GB, which generation and training take turns on.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: qwen3-30b-a3b}
spec:
  model: {name: Qwen/Qwen3-30B-A3B}
  data:
    train: [{path: open-r1/DAPO-Math-17k-Processed, subset: en, split: train}]
    answerField: solution
    systemPrompt: Solve the problem step by step, and put the final answer in \boxed{}.
  rewards: [{type: math}]
  rollout:
    samplesPerPrompt: 8
    maxNewTokens: 8192
    maxEpisodeTokens: 10240
    timeoutSeconds: 3600
    replayRouting: true
    engineArgs: {enable_expert_parallel: true}
  training:
    steps: 200
    promptsPerStep: 32
    offload: true  # Adam's moments, 227 GiB, stay on the host
  nodePools: [{name: gpu-80gb, acceleratorMemory: 80G}]  # add a nodeSelector for yours
  producers: {colocate: true, parallelism: {tensor: 8}}
  consumers:
    gpus: 8
    pool: gpu-80gb
    parallelism: {expert: 8}
    resources: {requests: {cpu: 64, memory: 800Gi}}
  driver: {resources: {requests: {cpu: 2, memory: 8Gi}}}
  storage: {persistentVolumeClaim: runs, cache: runs}
