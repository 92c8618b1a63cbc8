# A dataset of reasoning-gym, whose problems are generated from the rows' seeds. Needs rljob[reasoning-gym].
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: reasoning-gym
spec:
  model: {name: Qwen/Qwen3-0.6B}
  agent:
    environment:
      class: rljob.environments.reasoning_gym:ReasoningGym
      args:
        dataset: spiral_matrix
        config: {min_n: 2, max_n: 3}
  rollout: {maxNewTokens: 2048}
  training: {steps: 100}
