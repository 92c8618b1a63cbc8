# DAPO on a 7B model, after verl's recipe: its data files and its reward of -1 or 1, synchronous, on 64 shared GPUs.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: dapo-7b}
spec:
  model: {name: Qwen/Qwen2.5-Math-7B, configOverrides: {max_position_embeddings: 32768}}
  data:
    train: [{path: BytedTsinghua-SIA/DAPO-Math-17k, split: train}]
    eval: [{name: aime, path: BytedTsinghua-SIA/AIME-2024, split: train}]
    answerField: reward_model.ground_truth
    maxPromptTokens: 2048
    truncation: left
  rewards: [{type: python, function: "rljob.rewards.data_source:compute_score"}]
  algorithm:
    name: dapo
    loss: {dualClip: 10, importanceLevel: none}
    filter: {reward: acc}
    lengthPenalty: {bufferTokens: 4096, factor: 1}
  rollout: {samplesPerPrompt: 16, maxNewTokens: 8192, maxEpisodeTokens: 10240}
  training:
    steps: 200
    promptsPerStep: 512
    updatesPerStep: 16
    schedule: {warmupSteps: 10}
    optimizer: {weightDecay: 0.1}
  evaluation: {everySteps: 10, temperature: 1, topP: 0.7}
  producers: {colocate: true, parallelism: {tensor: 4}}
  consumers: {replicas: 8, gpus: 8, parallelism: {sequence: 4, replicate: 2}}
  storage: {persistentVolumeClaim: runs}
