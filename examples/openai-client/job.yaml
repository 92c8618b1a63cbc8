# The conversation of examples/running-total, led by a function with the `openai` client. It learns on a CPU in minutes.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: openai-client}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    eval:
      - name: held-out
        rows: [{seed: -1}, {seed: -2}, {seed: -3}, {seed: -4}, {seed: -5}, {seed: -6}, {seed: -7}, {seed: -8},
               {seed: -9}, {seed: -10}, {seed: -11}, {seed: -12}, {seed: -13}, {seed: -14}, {seed: -15}, {seed: -16}]
  agent:
    program: {function: "quiz:run"}
  rollout: {samplesPerPrompt: 8, maxNewTokens: 14, maxStaleness: 0}
  training: {steps: 8, promptsPerStep: 4, learningRate: 1e-5, schedule: {type: linear}}
  storage: {persistentVolumeClaim: runs}  # for Kubernetes only
