# Qwen3-VL learns geometry from figures, on one node of 8 GPUs with 80 GB. Its vision tower stays frozen.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: qwen3-vl}
spec:
  model:
    name: Qwen/Qwen3-VL-8B-Instruct
    imageProcessorArgs: {size: {shortest_edge: 65536, longest_edge: 1048576}}  # pixels: 64 to 1,024 tokens an image
  data:
    train: [{path: hiyouga/geometry3k, split: train}]
    eval: [{path: hiyouga/geometry3k, split: test}]
    promptField: problem
    imagesField: images
    systemPrompt: Solve the problem step by step, and put the final answer in \boxed{}.
  rewards: [{type: math}]
  rollout: {samplesPerPrompt: 8, maxNewTokens: 4096, maxEpisodeTokens: 6144}
  training: {steps: 200, promptsPerStep: 64}
  evaluation: {everySteps: 20}
  nodePools: [{name: gpu-80gb, acceleratorMemory: 80G}]  # add a nodeSelector for yours
  producers: {colocate: true, parallelism: {tensor: 2}}
  consumers: {gpus: 8, pool: gpu-80gb, resources: {requests: {cpu: 32, memory: 480Gi}}}
  driver: {resources: {requests: {cpu: 2, memory: 16Gi}}, sharedMemory: 8Gi}
  storage: {persistentVolumeClaim: runs, cache: runs}
