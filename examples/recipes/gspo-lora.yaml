# GSPO with LoRA on one GPU, after TRL's example, and with TRL's own rewards: `pip install trl`.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: gspo-lora}
spec:
  model: {name: Qwen/Qwen3-0.6B, lora: {rank: 16, alpha: 32, targetModules: [q_proj, v_proj]}}
  data:
    train: [{path: AI-MO/NuminaMath-TIR, split: "train[:5%]"}]
    promptField: problem
    systemPrompt: Reason between <think> and </think>, and then give the answer in \boxed{}.
  rewards:
    - {type: python, function: "trl.rewards:think_format_reward"}
    - {type: python, function: "trl.rewards:accuracy_reward"}  # it reads the column `solution`
  algorithm: {name: gspo, loss: {importanceLevel: none}}
  rollout: {samplesPerPrompt: 8, maxNewTokens: 1024}
  training:
    epochs: 3
    promptsPerStep: 8
    updatesPerStep: 4
    learningRate: 1e-5
    schedule: {type: linear}
  producers: {colocate: true}
  consumers: {gpus: 1}
  storage: {persistentVolumeClaim: runs}
