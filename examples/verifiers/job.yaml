# A verifiers environment, through the endpoint. First:
#   python -m venv /opt/verifiers && /opt/verifiers/bin/pip install verifiers==0.4.0
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: verifiers
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train:
      - rows: [{task: 0}, {task: 1}, {task: 2}, {task: 3}, {task: 4}, {task: 5}, {task: 6}, {task: 7}]
  agent:
    program:
      command: [/opt/verifiers/bin/python, play.py, env.toml]
      concurrency: 8
  rollout: {samplesPerPrompt: 4, maxNewTokens: 16}
  training: {steps: 4, promptsPerStep: 2}
