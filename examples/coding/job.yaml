# Coding tasks in Harbor's format. Each episode gets a container, and the task's tests are copied in when it has ended.
# It needs Docker or Podman, or on Kubernetes the chart's container service. Try the tasks first: rljob verify job.yaml
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: coding}
spec:
  model: {name: Qwen/Qwen3-4B-Instruct-2507}
  data:
    train: [{path: ./tasks}]
    systemPrompt: Do the task with your tools, check your work, and then say that you are done.
  agent:
    container: {user: 1000, keepProcesses: false}  # leave both out for tasks that expect root, or start servers
    tools: [{builtin: bash}, {builtin: files}]
    maxTurns: 12
  rewards: [{type: harbor}]
  rollout: {maxNewTokens: 512}
  training: {steps: 20, promptsPerStep: 2}
