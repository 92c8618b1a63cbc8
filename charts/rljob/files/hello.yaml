# Three steps on a CPU, to see that a cluster can train. `kubectl apply -f` takes it as it is, and `helm test` runs it.
# It needs a default StorageClass, and pods that reach the Hugging Face hub.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: hello}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 8Gi}}
---
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: hello}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    systemPrompt: Answer with only the number.
    train:
      - rows:
          - {prompt: "What is 2 + 3?", answer: "5"}
          - {prompt: "What is 4 + 4?", answer: "8"}
          - {prompt: "What is 1 + 6?", answer: "7"}
          - {prompt: "What is 7 + 2?", answer: "9"}
          - {prompt: "What is 3 + 3?", answer: "6"}
          - {prompt: "What is 5 + 5?", answer: "10"}
  rewards: [{type: math}]
  rollout: {samplesPerPrompt: 8, maxNewTokens: 12}
  training: {steps: 3, promptsPerStep: 2, learningRate: 1e-5}
  storage: {persistentVolumeClaim: hello}
  consumers:
    # Only one node can mount this claim, so the consumer joins the driver there. A ReadWriteMany claim needs no such rule.
    podTemplate:
      spec:
        affinity:
          podAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: kubernetes.io/hostname
                labelSelector: {matchLabels: {rljob.dev/job: hello, rljob.dev/role: driver}}
