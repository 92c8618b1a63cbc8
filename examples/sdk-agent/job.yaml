# An agent of the OpenAI Agents SDK, with a tool and a sub-agent. The policy plays both agents.
# It needs `pip install openai-agents`, on Kubernetes in the job's image.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: sdk-agent}
spec:
  model: {name: Qwen/Qwen3-1.7B}
  agent:
    program: {function: "shop:run"}
  rollout: {samplesPerPrompt: 8, maxNewTokens: 1024}
  training: {steps: 50, promptsPerStep: 16}
  storage: {persistentVolumeClaim: runs}  # for Kubernetes only
