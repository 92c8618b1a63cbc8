# Search-R1, after verl's recipe: the model may search once, and then answers in <answer> tags.
# It needs the files that verl's preprocess_search_r1_dataset.py writes, and Search-R1's retrieval server.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: search-r1}
spec:
  model: {name: Qwen/Qwen2.5-3B-Instruct}
  data:
    train: [{path: search-r1/train.parquet}]
    eval: [{path: search-r1/test.parquet}]
    answerField: reward_model.ground_truth
    maxPromptTokens: 4096
    shuffle: false
  rewards: [{type: python, function: "rljob.rewards.data_source:compute_score"}]
  agent:
    tools:
      - function: retriever:Search
        args:
          config: {url: "http://127.0.0.1:8000/retrieve", passages: 3}
          tool_schema:
            type: function
            function:
              name: search
              description: Finds passages of Wikipedia.
              parameters:
                type: object
                properties: {query_list: {type: array, items: {type: string}, description: What to look for.}}
                required: [query_list]
        maxOutputCharacters: 256  # verl's default, which is little for three passages
        truncation: middle
    maxTurns: 2
    maxCallsPerTurn: 1
    maxResponseTokens: 3000
  algorithm:
    loss: {normalization: token, dualClip: 3, importanceLevel: none}
    kl: {coefficient: 0.001}
  rollout: {samplesPerPrompt: 5, maxNewTokens: 3000, maxEpisodeTokens: 7096}
  training:
    epochs: 1
    promptsPerStep: 512
    updatesPerStep: 2
    schedule: {warmupRatio: 0.285}
    optimizer: {weightDecay: 0.01}
  evaluation: {everySteps: 50, beforeTraining: false, groupBy: data_source}
  producers: {colocate: true}
  consumers: {gpus: 8}
  storage: {persistentVolumeClaim: runs}
