# An OpenEnv server. `openenv init echo` writes the one that this expects, which rewards longer messages.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: openenv
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    systemPrompt: Say something, and it is echoed.
  agent:
    environment:
      class: rljob.environments.openenv:OpenEnv
      args: {url: "http://127.0.0.1:8000", observationField: echoed_message}
      concurrency: 1   # the server's max_concurrent_envs
    maxTurns: 2
  rollout: {samplesPerPrompt: 4, maxNewTokens: 16}
  training: {steps: 4, promptsPerStep: 2}
