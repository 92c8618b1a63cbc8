# Teaches a 135M model to give a sum within 12 tokens, in a few minutes on two CPU cores.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: quickstart}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{path: sums/train.jsonl}]
    eval: [{name: heldout, path: sums/heldout.jsonl}]
    systemPrompt: Answer with only the number.
  rewards: [{type: math}]
  rollout: {samplesPerPrompt: 8, maxNewTokens: 12}
  training: {steps: 12, promptsPerStep: 4, learningRate: 1e-5, schedule: {type: linear}}
  storage: {persistentVolumeClaim: runs}  # for Kubernetes, where `kubectl rljob submit` takes the data along
