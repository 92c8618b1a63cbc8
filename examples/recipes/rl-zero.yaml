# RL-Zero on a base model, after open-instruct's recipe for OLMo 3: asynchronous, on 72 GPUs.
# A prompt that is solved 7 times in 8 is retired, and evaluation has twice the length of training.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: rl-zero}
spec:
  model:
    name: allenai/Olmo-3-1025-7B
    chatTemplate: |-
      {% for message in messages %}{% if message.role == "assistant" %}{{ message.content + eos_token }}
      {%- else %}{{ message.content + '\n\nSolve it step by step, and end with a line "Answer: ...".\n' }}
      {%- endif %}{% endfor %}
  data:
    train: [{path: allenai/Dolci-RLZero-Math-7B, split: train, promptField: messages, answerField: ground_truth}]
    eval: [{name: aime, path: HuggingFaceH4/aime_2024, split: train, promptField: problem}]
    maxPromptTokens: 2048
  rewards: [{type: math, weight: 10}]
  algorithm:
    advantage: {type: drgrpo}
    loss: {normalization: token, importanceCap: 2}
    filter: {reward: math, retireAbove: 0.875}
  rollout: {samplesPerPrompt: 8, maxNewTokens: 16384, maxEpisodeTokens: 18432, maxStaleness: 8}
  training: {steps: 3000, promptsPerStep: 32, seed: 1, optimizer: {maxGradNorm: 0}}
  evaluation: {everySteps: 100, samplesPerPrompt: 32, temperature: 1, maxNewTokens: 32768}
  checkpoint: {everySteps: 100, exportEverySteps: 100}
  producers: {replicas: 7, gpus: 8}
  consumers: {replicas: 2, gpus: 8}
  storage: {persistentVolumeClaim: runs}
