# Generated from the code by `python hack/generate.py`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rlprofiles.rljob.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: rljob.dev
  scope: Namespaced
  names:
    kind: RLProfile
    listKind: RLProfileList
    plural: rlprofiles
    singular: rlprofile
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Setups
      type: integer
      jsonPath: .status.step
    - name: Total
      type: integer
      jsonPath: .status.totalSteps
    - name: Seconds/step
      type: number
      jsonPath: .status.recommendation.stepSeconds
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Progressing")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Seconds left
      type: integer
      jsonPath: .status.remainingSeconds
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Progressing")].message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: Measures a job under several layouts and sizes, and recommends the fastest.
        required:
        - spec
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 39 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: metadata.name must be at most 39 lower-case letters, digits and hyphens, starting with a letter
        - rule: 'has(self.status) && (!has(oldSelf.status) || self.status != oldSelf.status) || (has(self.spec.model) ? has(oldSelf.spec.model)
            && self.spec.model == oldSelf.spec.model : !(has(oldSelf.spec.model))) && (has(self.spec.data) && has(self.spec.data.train)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.train) && self.spec.data.train == oldSelf.spec.data.train :
            !(has(oldSelf.spec.data) && has(oldSelf.spec.data.train))) && (has(self.spec.data) && has(self.spec.data.promptField)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.promptField) && self.spec.data.promptField == oldSelf.spec.data.promptField
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.promptField))) && (has(self.spec.data) && has(self.spec.data.answerField)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.answerField) && self.spec.data.answerField == oldSelf.spec.data.answerField
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.answerField))) && (has(self.spec.data) && has(self.spec.data.completionField)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.completionField) && self.spec.data.completionField == oldSelf.spec.data.completionField
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.completionField))) && (has(self.spec.data) && has(self.spec.data.imagesField)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.imagesField) && self.spec.data.imagesField == oldSelf.spec.data.imagesField
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.imagesField))) && (has(self.spec.data) && has(self.spec.data.toolsField)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.toolsField) && self.spec.data.toolsField == oldSelf.spec.data.toolsField
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.toolsField))) && (has(self.spec.data) && has(self.spec.data.systemPrompt)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.systemPrompt) && self.spec.data.systemPrompt == oldSelf.spec.data.systemPrompt
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.systemPrompt))) && (has(self.spec.data) && has(self.spec.data.promptTemplate)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.promptTemplate) && self.spec.data.promptTemplate == oldSelf.spec.data.promptTemplate
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.promptTemplate))) && (has(self.spec.data) && has(self.spec.data.transform)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.transform) && self.spec.data.transform == oldSelf.spec.data.transform
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.transform))) && (has(self.spec.data) && has(self.spec.data.maxPromptTokens)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.maxPromptTokens) && self.spec.data.maxPromptTokens == oldSelf.spec.data.maxPromptTokens
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.maxPromptTokens))) && (has(self.spec.data) && has(self.spec.data.truncation)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.truncation) && self.spec.data.truncation == oldSelf.spec.data.truncation
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.truncation))) && (has(self.spec.data) && has(self.spec.data.shuffle)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.shuffle) && self.spec.data.shuffle == oldSelf.spec.data.shuffle
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.shuffle))) && (has(self.spec.storage) ? has(oldSelf.spec.storage)
            && self.spec.storage == oldSelf.spec.storage : !(has(oldSelf.spec.storage)))'
          messageExpression: '''the run folder depends on these, so create a job with another name. They can never change:''
            + ((has(self.spec.model) ? has(oldSelf.spec.model) && self.spec.model == oldSelf.spec.model : !(has(oldSelf.spec.model)))
            ? '''' : '' spec.model'') + ((has(self.spec.data) && has(self.spec.data.train) ? has(oldSelf.spec.data) && has(oldSelf.spec.data.train)
            && self.spec.data.train == oldSelf.spec.data.train : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.train)))
            ? '''' : '' spec.data.train'') + ((has(self.spec.data) && has(self.spec.data.promptField) ? has(oldSelf.spec.data)
            && has(oldSelf.spec.data.promptField) && self.spec.data.promptField == oldSelf.spec.data.promptField : !(has(oldSelf.spec.data)
            && has(oldSelf.spec.data.promptField))) ? '''' : '' spec.data.promptField'') + ((has(self.spec.data) && has(self.spec.data.answerField)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.answerField) && self.spec.data.answerField == oldSelf.spec.data.answerField
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.answerField))) ? '''' : '' spec.data.answerField'') + ((has(self.spec.data)
            && has(self.spec.data.completionField) ? has(oldSelf.spec.data) && has(oldSelf.spec.data.completionField) && self.spec.data.completionField
            == oldSelf.spec.data.completionField : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.completionField))) ?
            '''' : '' spec.data.completionField'') + ((has(self.spec.data) && has(self.spec.data.imagesField) ? has(oldSelf.spec.data)
            && has(oldSelf.spec.data.imagesField) && self.spec.data.imagesField == oldSelf.spec.data.imagesField : !(has(oldSelf.spec.data)
            && has(oldSelf.spec.data.imagesField))) ? '''' : '' spec.data.imagesField'') + ((has(self.spec.data) && has(self.spec.data.toolsField)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.toolsField) && self.spec.data.toolsField == oldSelf.spec.data.toolsField
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.toolsField))) ? '''' : '' spec.data.toolsField'') + ((has(self.spec.data)
            && has(self.spec.data.systemPrompt) ? has(oldSelf.spec.data) && has(oldSelf.spec.data.systemPrompt) && self.spec.data.systemPrompt
            == oldSelf.spec.data.systemPrompt : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.systemPrompt))) ? '''' :
            '' spec.data.systemPrompt'') + ((has(self.spec.data) && has(self.spec.data.promptTemplate) ? has(oldSelf.spec.data)
            && has(oldSelf.spec.data.promptTemplate) && self.spec.data.promptTemplate == oldSelf.spec.data.promptTemplate
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.promptTemplate))) ? '''' : '' spec.data.promptTemplate'')
            + ((has(self.spec.data) && has(self.spec.data.transform) ? has(oldSelf.spec.data) && has(oldSelf.spec.data.transform)
            && self.spec.data.transform == oldSelf.spec.data.transform : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.transform)))
            ? '''' : '' spec.data.transform'') + ((has(self.spec.data) && has(self.spec.data.maxPromptTokens) ? has(oldSelf.spec.data)
            && has(oldSelf.spec.data.maxPromptTokens) && self.spec.data.maxPromptTokens == oldSelf.spec.data.maxPromptTokens
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.maxPromptTokens))) ? '''' : '' spec.data.maxPromptTokens'')
            + ((has(self.spec.data) && has(self.spec.data.truncation) ? has(oldSelf.spec.data) && has(oldSelf.spec.data.truncation)
            && self.spec.data.truncation == oldSelf.spec.data.truncation : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.truncation)))
            ? '''' : '' spec.data.truncation'') + ((has(self.spec.data) && has(self.spec.data.shuffle) ? has(oldSelf.spec.data)
            && has(oldSelf.spec.data.shuffle) && self.spec.data.shuffle == oldSelf.spec.data.shuffle : !(has(oldSelf.spec.data)
            && has(oldSelf.spec.data.shuffle))) ? '''' : '' spec.data.shuffle'') + ((has(self.spec.storage) ? has(oldSelf.spec.storage)
            && self.spec.storage == oldSelf.spec.storage : !(has(oldSelf.spec.storage))) ? '''' : '' spec.storage'')'
          fieldPath: .spec
          reason: FieldValueForbidden
        - rule: 'has(self.status) && (!has(oldSelf.status) || self.status != oldSelf.status) || oldSelf.spec.suspend || self.spec.suspend
            || has(oldSelf.status) && has(oldSelf.status.completionTime) || (has(self.spec.backoffLimit) ? has(oldSelf.spec.backoffLimit)
            && self.spec.backoffLimit == oldSelf.spec.backoffLimit : !(has(oldSelf.spec.backoffLimit))) && (has(self.spec.activeDeadlineSeconds)
            ? has(oldSelf.spec.activeDeadlineSeconds) && self.spec.activeDeadlineSeconds == oldSelf.spec.activeDeadlineSeconds
            : !(has(oldSelf.spec.activeDeadlineSeconds))) && (has(self.spec.progressDeadlineSeconds) ? has(oldSelf.spec.progressDeadlineSeconds)
            && self.spec.progressDeadlineSeconds == oldSelf.spec.progressDeadlineSeconds : !(has(oldSelf.spec.progressDeadlineSeconds)))
            && (has(self.spec.terminationGracePeriodSeconds) ? has(oldSelf.spec.terminationGracePeriodSeconds) && self.spec.terminationGracePeriodSeconds
            == oldSelf.spec.terminationGracePeriodSeconds : !(has(oldSelf.spec.terminationGracePeriodSeconds))) && (has(self.spec.data)
            && has(self.spec.data.eval) ? has(oldSelf.spec.data) && has(oldSelf.spec.data.eval) && self.spec.data.eval ==
            oldSelf.spec.data.eval : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.eval))) && (has(self.spec.data) &&
            has(self.spec.data.keepEvalPrompts) ? has(oldSelf.spec.data) && has(oldSelf.spec.data.keepEvalPrompts) && self.spec.data.keepEvalPrompts
            == oldSelf.spec.data.keepEvalPrompts : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.keepEvalPrompts))) &&
            (has(self.spec.rewards) ? has(oldSelf.spec.rewards) && self.spec.rewards == oldSelf.spec.rewards : !(has(oldSelf.spec.rewards)))
            && (has(self.spec.agent) ? has(oldSelf.spec.agent) && self.spec.agent == oldSelf.spec.agent : !(has(oldSelf.spec.agent)))
            && (has(self.spec.sandbox) ? has(oldSelf.spec.sandbox) && self.spec.sandbox == oldSelf.spec.sandbox : !(has(oldSelf.spec.sandbox)))
            && (has(self.spec.code) ? has(oldSelf.spec.code) && self.spec.code == oldSelf.spec.code : !(has(oldSelf.spec.code)))
            && (has(self.spec.algorithm) ? has(oldSelf.spec.algorithm) && self.spec.algorithm == oldSelf.spec.algorithm :
            !(has(oldSelf.spec.algorithm))) && (has(self.spec.reference) ? has(oldSelf.spec.reference) && self.spec.reference
            == oldSelf.spec.reference : !(has(oldSelf.spec.reference))) && (has(self.spec.critic) ? has(oldSelf.spec.critic)
            && self.spec.critic == oldSelf.spec.critic : !(has(oldSelf.spec.critic))) && (has(self.spec.teacher) ? has(oldSelf.spec.teacher)
            && self.spec.teacher == oldSelf.spec.teacher : !(has(oldSelf.spec.teacher))) && (has(self.spec.visionEncoder)
            ? has(oldSelf.spec.visionEncoder) && self.spec.visionEncoder == oldSelf.spec.visionEncoder : !(has(oldSelf.spec.visionEncoder)))
            && (has(self.spec.rollout) ? has(oldSelf.spec.rollout) && self.spec.rollout == oldSelf.spec.rollout : !(has(oldSelf.spec.rollout)))
            && (has(self.spec.training) ? has(oldSelf.spec.training) && self.spec.training == oldSelf.spec.training : !(has(oldSelf.spec.training)))
            && (has(self.spec.evaluation) ? has(oldSelf.spec.evaluation) && self.spec.evaluation == oldSelf.spec.evaluation
            : !(has(oldSelf.spec.evaluation))) && (has(self.spec.checkpoint) ? has(oldSelf.spec.checkpoint) && self.spec.checkpoint
            == oldSelf.spec.checkpoint : !(has(oldSelf.spec.checkpoint))) && (has(self.spec.tracking) ? has(oldSelf.spec.tracking)
            && self.spec.tracking == oldSelf.spec.tracking : !(has(oldSelf.spec.tracking))) && (has(self.spec.producers) ?
            has(oldSelf.spec.producers) && self.spec.producers == oldSelf.spec.producers : !(has(oldSelf.spec.producers)))
            && (has(self.spec.consumers) ? has(oldSelf.spec.consumers) && self.spec.consumers == oldSelf.spec.consumers :
            !(has(oldSelf.spec.consumers))) && (has(self.spec.driver) ? has(oldSelf.spec.driver) && self.spec.driver == oldSelf.spec.driver
            : !(has(oldSelf.spec.driver))) && (has(self.spec.head) ? has(oldSelf.spec.head) && self.spec.head == oldSelf.spec.head
            : !(has(oldSelf.spec.head))) && (has(self.spec.nodePools) ? has(oldSelf.spec.nodePools) && self.spec.nodePools
            == oldSelf.spec.nodePools : !(has(oldSelf.spec.nodePools))) && (has(self.spec.scheduling) ? has(oldSelf.spec.scheduling)
            && self.spec.scheduling == oldSelf.spec.scheduling : !(has(oldSelf.spec.scheduling))) && (has(self.spec.image)
            ? has(oldSelf.spec.image) && self.spec.image == oldSelf.spec.image : !(has(oldSelf.spec.image))) && (has(self.spec.env)
            ? has(oldSelf.spec.env) && self.spec.env == oldSelf.spec.env : !(has(oldSelf.spec.env))) && (has(self.spec.envFrom)
            ? has(oldSelf.spec.envFrom) && self.spec.envFrom == oldSelf.spec.envFrom : !(has(oldSelf.spec.envFrom))) && (has(self.spec.podTemplate)
            ? has(oldSelf.spec.podTemplate) && self.spec.podTemplate == oldSelf.spec.podTemplate : !(has(oldSelf.spec.podTemplate)))
            && (has(self.spec.sweep) ? has(oldSelf.spec.sweep) && self.spec.sweep == oldSelf.spec.sweep : !(has(oldSelf.spec.sweep)))'
          messageExpression: '''set spec.suspend to true first. These can change only while the job is suspended:'' + ((has(self.spec.backoffLimit)
            ? has(oldSelf.spec.backoffLimit) && self.spec.backoffLimit == oldSelf.spec.backoffLimit : !(has(oldSelf.spec.backoffLimit)))
            ? '''' : '' spec.backoffLimit'') + ((has(self.spec.activeDeadlineSeconds) ? has(oldSelf.spec.activeDeadlineSeconds)
            && self.spec.activeDeadlineSeconds == oldSelf.spec.activeDeadlineSeconds : !(has(oldSelf.spec.activeDeadlineSeconds)))
            ? '''' : '' spec.activeDeadlineSeconds'') + ((has(self.spec.progressDeadlineSeconds) ? has(oldSelf.spec.progressDeadlineSeconds)
            && self.spec.progressDeadlineSeconds == oldSelf.spec.progressDeadlineSeconds : !(has(oldSelf.spec.progressDeadlineSeconds)))
            ? '''' : '' spec.progressDeadlineSeconds'') + ((has(self.spec.terminationGracePeriodSeconds) ? has(oldSelf.spec.terminationGracePeriodSeconds)
            && self.spec.terminationGracePeriodSeconds == oldSelf.spec.terminationGracePeriodSeconds : !(has(oldSelf.spec.terminationGracePeriodSeconds)))
            ? '''' : '' spec.terminationGracePeriodSeconds'') + ((has(self.spec.data) && has(self.spec.data.eval) ? has(oldSelf.spec.data)
            && has(oldSelf.spec.data.eval) && self.spec.data.eval == oldSelf.spec.data.eval : !(has(oldSelf.spec.data) &&
            has(oldSelf.spec.data.eval))) ? '''' : '' spec.data.eval'') + ((has(self.spec.data) && has(self.spec.data.keepEvalPrompts)
            ? has(oldSelf.spec.data) && has(oldSelf.spec.data.keepEvalPrompts) && self.spec.data.keepEvalPrompts == oldSelf.spec.data.keepEvalPrompts
            : !(has(oldSelf.spec.data) && has(oldSelf.spec.data.keepEvalPrompts))) ? '''' : '' spec.data.keepEvalPrompts'')
            + ((has(self.spec.rewards) ? has(oldSelf.spec.rewards) && self.spec.rewards == oldSelf.spec.rewards : !(has(oldSelf.spec.rewards)))
            ? '''' : '' spec.rewards'') + ((has(self.spec.agent) ? has(oldSelf.spec.agent) && self.spec.agent == oldSelf.spec.agent
            : !(has(oldSelf.spec.agent))) ? '''' : '' spec.agent'') + ((has(self.spec.sandbox) ? has(oldSelf.spec.sandbox)
            && self.spec.sandbox == oldSelf.spec.sandbox : !(has(oldSelf.spec.sandbox))) ? '''' : '' spec.sandbox'') + ((has(self.spec.code)
            ? has(oldSelf.spec.code) && self.spec.code == oldSelf.spec.code : !(has(oldSelf.spec.code))) ? '''' : '' spec.code'')
            + ((has(self.spec.algorithm) ? has(oldSelf.spec.algorithm) && self.spec.algorithm == oldSelf.spec.algorithm :
            !(has(oldSelf.spec.algorithm))) ? '''' : '' spec.algorithm'') + ((has(self.spec.reference) ? has(oldSelf.spec.reference)
            && self.spec.reference == oldSelf.spec.reference : !(has(oldSelf.spec.reference))) ? '''' : '' spec.reference'')
            + ((has(self.spec.critic) ? has(oldSelf.spec.critic) && self.spec.critic == oldSelf.spec.critic : !(has(oldSelf.spec.critic)))
            ? '''' : '' spec.critic'') + ((has(self.spec.teacher) ? has(oldSelf.spec.teacher) && self.spec.teacher == oldSelf.spec.teacher
            : !(has(oldSelf.spec.teacher))) ? '''' : '' spec.teacher'') + ((has(self.spec.visionEncoder) ? has(oldSelf.spec.visionEncoder)
            && self.spec.visionEncoder == oldSelf.spec.visionEncoder : !(has(oldSelf.spec.visionEncoder))) ? '''' : '' spec.visionEncoder'')
            + ((has(self.spec.rollout) ? has(oldSelf.spec.rollout) && self.spec.rollout == oldSelf.spec.rollout : !(has(oldSelf.spec.rollout)))
            ? '''' : '' spec.rollout'') + ((has(self.spec.training) ? has(oldSelf.spec.training) && self.spec.training ==
            oldSelf.spec.training : !(has(oldSelf.spec.training))) ? '''' : '' spec.training'') + ((has(self.spec.evaluation)
            ? has(oldSelf.spec.evaluation) && self.spec.evaluation == oldSelf.spec.evaluation : !(has(oldSelf.spec.evaluation)))
            ? '''' : '' spec.evaluation'') + ((has(self.spec.checkpoint) ? has(oldSelf.spec.checkpoint) && self.spec.checkpoint
            == oldSelf.spec.checkpoint : !(has(oldSelf.spec.checkpoint))) ? '''' : '' spec.checkpoint'') + ((has(self.spec.tracking)
            ? has(oldSelf.spec.tracking) && self.spec.tracking == oldSelf.spec.tracking : !(has(oldSelf.spec.tracking))) ?
            '''' : '' spec.tracking'') + ((has(self.spec.producers) ? has(oldSelf.spec.producers) && self.spec.producers ==
            oldSelf.spec.producers : !(has(oldSelf.spec.producers))) ? '''' : '' spec.producers'') + ((has(self.spec.consumers)
            ? has(oldSelf.spec.consumers) && self.spec.consumers == oldSelf.spec.consumers : !(has(oldSelf.spec.consumers)))
            ? '''' : '' spec.consumers'') + ((has(self.spec.driver) ? has(oldSelf.spec.driver) && self.spec.driver == oldSelf.spec.driver
            : !(has(oldSelf.spec.driver))) ? '''' : '' spec.driver'') + ((has(self.spec.head) ? has(oldSelf.spec.head) &&
            self.spec.head == oldSelf.spec.head : !(has(oldSelf.spec.head))) ? '''' : '' spec.head'') + ((has(self.spec.nodePools)
            ? has(oldSelf.spec.nodePools) && self.spec.nodePools == oldSelf.spec.nodePools : !(has(oldSelf.spec.nodePools)))
            ? '''' : '' spec.nodePools'') + ((has(self.spec.scheduling) ? has(oldSelf.spec.scheduling) && self.spec.scheduling
            == oldSelf.spec.scheduling : !(has(oldSelf.spec.scheduling))) ? '''' : '' spec.scheduling'') + ((has(self.spec.image)
            ? has(oldSelf.spec.image) && self.spec.image == oldSelf.spec.image : !(has(oldSelf.spec.image))) ? '''' : '' spec.image'')
            + ((has(self.spec.env) ? has(oldSelf.spec.env) && self.spec.env == oldSelf.spec.env : !(has(oldSelf.spec.env)))
            ? '''' : '' spec.env'') + ((has(self.spec.envFrom) ? has(oldSelf.spec.envFrom) && self.spec.envFrom == oldSelf.spec.envFrom
            : !(has(oldSelf.spec.envFrom))) ? '''' : '' spec.envFrom'') + ((has(self.spec.podTemplate) ? has(oldSelf.spec.podTemplate)
            && self.spec.podTemplate == oldSelf.spec.podTemplate : !(has(oldSelf.spec.podTemplate))) ? '''' : '' spec.podTemplate'')
            + ((has(self.spec.sweep) ? has(oldSelf.spec.sweep) && self.spec.sweep == oldSelf.spec.sweep : !(has(oldSelf.spec.sweep)))
            ? '''' : '' spec.sweep'')'
          fieldPath: .spec
          reason: FieldValueForbidden
        properties:
          apiVersion:
            type: string
            description: rljob.dev/v1alpha1
          kind:
            type: string
            description: RLProfile
          metadata:
            type: object
          spec:
            description: A job, and the axes along which to measure it. The measurements run on the job's own pods.
            properties:
              suspend:
                default: false
                description: Saves a checkpoint and releases every pod. Set it back to false to resume.
                type: boolean
              backoffLimit:
                default: 3
                description: How many attempts may fail, or trainers be lost, with no preemption and no checkpoint committed
                  since.
                minimum: 0
                type: integer
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: The job saves a checkpoint and fails after this long. Time queued or suspended does not count.
              progressDeadlineSeconds:
                default: 3600
                description: 'An attempt is restarted when nothing has moved for this long: no download, group, micro-batch
                  or checkpoint. Trainers that hang are replaced sooner.'
                maximum: 2147483647
                minimum: 10
                type: integer
              terminationGracePeriodSeconds:
                default: 300
                description: How long there is to end the step and save a checkpoint when the driver or a trainer's pod is
                  told to stop.
                maximum: 2147483647
                minimum: 1
                type: integer
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: Deletes the job and its logs this long after it completes or fails. The run folder stays.
              model:
                description: 'The policy: the model to train.'
                properties:
                  name:
                    description: A hub id, or a folder that `from_pretrained` loads.
                    maxLength: 1024
                    minLength: 1
                    type: string
                  revision:
                    maxLength: 256
                    type: string
                    description: A branch, tag or commit on the hub.
                  dtype:
                    default: auto
                    description: 'The compute precision of generation and training. `auto` is bfloat16 on a GPU and float32
                      on a CPU. This is mixed precision: master weights are always float32.'
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    type: string
                  flashLinearAttention:
                    type: boolean
                    description: Whether gated delta nets use flash-linear-attention's kernels on a GPU, where they pass the
                      start-up check. On if left out. vLLM has kernels of its own.
                  trustRemoteCode:
                    default: false
                    description: Allows the model's own Python code to run.
                    type: boolean
                  chatTemplate:
                    type: string
                    description: A Jinja chat template, in place of the model's own. A reference or a critic reads the policy's
                      tokens, and takes no other.
                  chatTemplateArgs:
                    default: {}
                    description: Variables for the chat template, such as `enable_thinking`. A reference or a critic takes
                      no others.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  configOverrides:
                    default: {}
                    description: Values that replace those in the model's `config.json`. Those for a part, such as `text_config`,
                      are laid over the part's own.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  images:
                    default: false
                    description: 'Shows images to a model that can also train on text alone: Qwen3.5 or Gemma 3. An `imagesField`
                      or a `visionEncoder` implies it. Set it if images come only from tools, agents or parts of messages.'
                    type: boolean
                  imageProcessorArgs:
                    default: {}
                    description: Values that replace the image processor's own, such as `size`, which decides how many tokens
                      an image takes. Only the policy's apply.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  lora:
                    description: 'LoRA: trains a low-rank adapter, and leaves the model''s own weights frozen.'
                    properties:
                      rank:
                        default: 16
                        description: The adapter's rank.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      alpha:
                        default: 32
                        description: 'LoRA''s alpha: the adapter''s output is multiplied by this over the rank.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      targetModules:
                        items:
                          type: string
                        maxItems: 64
                        type: array
                        description: The linear layers to adapt, such as `q_proj`. All of those in the decoder's layers if
                          left out.
                      targetParameters:
                        items:
                          type: string
                        maxItems: 64
                        minItems: 1
                        type: array
                        description: 'A mixture''s fused tensors of experts to adapt, as in peft: `experts.gate_up_proj` and
                          `experts.down_proj`. Each expert gets an adapter of its own. The experts stay frozen if left out.'
                      path:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: 'A peft adapter to go on training: a folder or a hub id. Its own rank, alpha and targets
                          apply.'
                    type: object
                    x-kubernetes-validations:
                    - message: 'targetModules may be empty only beside targetParameters: leave it out to adapt every linear
                        layer'
                      rule: '!has(self.targetModules) || size(self.targetModules) > 0 || has(self.targetParameters)'
                required:
                - name
                type: object
              data:
                description: The prompts to train and evaluate on.
                properties:
                  train:
                    default: []
                    description: Training sources. An environment or a program that needs none is given rows that hold only
                      a `seed`.
                    items:
                      description: One dataset.
                      properties:
                        name:
                          maxLength: 128
                          pattern: ^[A-Za-z0-9_][A-Za-z0-9_./-]*$
                          type: string
                          description: Its name in stats and in the ledger. The name of the file or hub dataset if left out.
                        path:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: A hub id, a file, a folder, a glob or a URL. Files may be JSON Lines, JSON, CSV, TSV,
                            Parquet or Arrow.
                        rows:
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                          description: The rows themselves, in place of `path`.
                        subset:
                          type: string
                          description: The subset of a hub dataset, or the subfolder of a folder.
                        split:
                          type: string
                          description: The split of a hub dataset, or a word in the names of a folder's files. A file, or
                            `rows`, is the one split `train`. Any split may be sliced, as in `train[:80%]`, `train[-500:]`
                            or `train[:10%]+train[20%:]`.
                        encoding:
                          type: string
                          description: The encoding of text files, such as `cp1251`. Needed if it is not UTF-8 or UTF-16,
                            and cannot be detected.
                        limit:
                          minimum: 1
                          type: integer
                          description: Uses only this many rows, from the top.
                        weight:
                          exclusiveMinimum: true
                          type: number
                          description: 'The mixture weight: its share of the training prompts, against the other sources''
                            weights (1 if left out). Where no source has a weight, every row is used once in an epoch.'
                          minimum: 0
                        promptField:
                          type: string
                          description: Replaces `data.promptField` for this source.
                        answerField:
                          type: string
                          description: Replaces `data.answerField` for this source.
                        completionField:
                          type: string
                          description: Replaces `data.completionField` for this source.
                        imagesField:
                          type: string
                          description: Replaces `data.imagesField` for this source. An empty text gives it no images.
                        toolsField:
                          type: string
                          description: Replaces `data.toolsField` for this source.
                        systemPrompt:
                          type: string
                          description: Replaces `data.systemPrompt` for this source.
                        promptTemplate:
                          type: string
                          description: Replaces `data.promptTemplate` for this source.
                        transform:
                          type: string
                          description: Replaces `data.transform` for this source.
                        agent:
                          description: Replaces `spec.agent` for this source. `{}` gives it none.
                          properties:
                            tools:
                              default: []
                              description: 'Tools for function calling: what the model may call.'
                              items:
                                description: Something that the model may call.
                                properties:
                                  builtin:
                                    enum:
                                    - python
                                    - bash
                                    - files
                                    type: string
                                    description: '`python` runs the model''s code in the sandbox. `bash` runs its commands
                                      in the episode''s container, and `files` reads, writes and edits files there.'
                                  function:
                                    type: string
                                    description: '`module:function`: a typed function with a docstring, sync or async. Or
                                      `module:Class`: each episode gets an instance, whose public methods are tools. A tool
                                      of verl''s is such a class too.'
                                  args:
                                    type: object
                                    description: What a class is made with, such as verl's `config` and `tool_schema`.
                                    x-kubernetes-preserve-unknown-fields: true
                                  mcp:
                                    description: A Model Context Protocol (MCP) server.
                                    properties:
                                      command:
                                        items:
                                          type: string
                                        maxItems: 64
                                        minItems: 1
                                        type: array
                                        description: The program and arguments of a server that each producer starts and talks
                                          to over stdio.
                                      url:
                                        maxLength: 2048
                                        pattern: ^https?://
                                        type: string
                                        description: The address of a server that speaks streamable HTTP.
                                      headers:
                                        additionalProperties:
                                          type: string
                                        default: {}
                                        description: HTTP headers, in which `${NAME}` stands for an environment variable.
                                        maxProperties: 32
                                        type: object
                                      tools:
                                        items:
                                          type: string
                                        maxItems: 128
                                        minItems: 1
                                        type: array
                                        description: The server's tools that the model is offered. All if left out.
                                      perEpisode:
                                        type: boolean
                                        description: Gives each episode a server, or over HTTP a session, of its own, which
                                          can hold its state.
                                    type: object
                                    x-kubernetes-validations:
                                    - message: set command or url, not both
                                      rule: has(self.command) != has(self.url)
                                  timeoutSeconds:
                                    exclusiveMinimum: true
                                    type: number
                                    description: The longest that one call may take. If left out, 5 of CPU time for `python`
                                      and 60 for others.
                                    minimum: 0
                                  maxOutputCharacters:
                                    default: 4000
                                    description: Longer output is truncated, and the model is told so.
                                    maximum: 1000000
                                    minimum: 1
                                    type: integer
                                  truncation:
                                    enum:
                                    - left
                                    - middle
                                    - right
                                    type: string
                                    description: Which part of a longer output is cut away. `right`, its end, if left out.
                                  concurrency:
                                    minimum: 1
                                    type: integer
                                    description: The most calls at a time in each producer. If left out, 256 for a sync function
                                      and 1,024 for others.
                                type: object
                                x-kubernetes-validations:
                                - message: set exactly one of builtin, function and mcp
                                  rule: '(has(self.builtin) ? 1 : 0) + (has(self.function) ? 1 : 0) + (has(self.mcp) ? 1 :
                                    0) == 1'
                              maxItems: 32
                              type: array
                            environment:
                              description: A class that answers each of the model's turns that calls no tool. Each episode
                                gets an instance.
                              properties:
                                class:
                                  description: '`module:Class`, with the methods `reset(row)`, `step(text)` and `close()`.'
                                  type: string
                                args:
                                  default: {}
                                  description: Arguments for the class.
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                timeoutSeconds:
                                  default: 60
                                  description: The longest that one call of a method may take. A longer call fails its episode.
                                  exclusiveMinimum: true
                                  type: number
                                  minimum: 0
                                concurrency:
                                  minimum: 1
                                  type: integer
                                  description: The most episodes at a time in each producer. If left out, 256 for a sync class
                                    and 1,024 for an async one.
                              required:
                              - class
                              type: object
                            program:
                              description: Your own agent. It drives each episode, and calls the policy through an OpenAI
                                and Anthropic endpoint.
                              properties:
                                function:
                                  minLength: 1
                                  type: string
                                  description: '`module:function`: `run(row, base_url, api_key)`, sync or async. It returns
                                    what a reward may return, or None to leave the scoring to `rewards`.'
                                command:
                                  items:
                                    type: string
                                  maxItems: 64
                                  minItems: 1
                                  type: array
                                  description: A program and its arguments. It gets the row as JSON on its standard input,
                                    and the endpoint in `OPENAI_BASE_URL`, `OPENAI_API_KEY`, `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`.
                                    If its last line of output is JSON with a `reward`, that is its reward.
                                inContainer:
                                  type: boolean
                                  description: Runs the command inside the episode's container, whose image needs `python3`
                                    for the tunnel to the endpoint.
                                args:
                                  default: {}
                                  description: Settings that the function receives, each under its name.
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                timeoutSeconds:
                                  default: 1200
                                  description: The longest that one run may take, not counting time in the queue. A longer
                                    run is killed, and has failed.
                                  exclusiveMinimum: true
                                  type: number
                                  minimum: 0
                                concurrency:
                                  minimum: 1
                                  type: integer
                                  description: The most runs at a time in each producer. If left out, 64 for a command, 256
                                    for a sync function and 1,024 for an async one.
                                memoryLimit:
                                  default: 4Gi
                                  description: The memory that each of its processes may take, beyond what importing the function
                                    took.
                                  maxLength: 32
                                  minimum: 0
                                  pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                  x-kubernetes-int-or-string: true
                              type: object
                              x-kubernetes-validations:
                              - message: set function or command, not both
                                rule: has(self.function) != has(self.command)
                            container:
                              description: 'A fresh container for each episode: a pod on Kubernetes, and Docker''s or Podman''s
                                on one machine.'
                              properties:
                                image:
                                  maxLength: 1024
                                  pattern: ^[A-Za-z0-9][A-Za-z0-9._:/@-]*$
                                  type: string
                                  description: Its image, which needs `sh` and `tar`. A Harbor task has its own, which this
                                    replaces.
                                imageField:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column that holds each row's image, in place of `image`. A dotted path
                                    reaches into nested columns.
                                resources:
                                  description: Its `cpu`, `memory` and `ephemeral-storage`. If left out, a Harbor task's own,
                                    or else limits of 1 CPU and 2Gi. One machine applies only the limits of `cpu` and `memory`.
                                  properties:
                                    requests:
                                      additionalProperties:
                                        maxLength: 32
                                        minimum: 0
                                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                        x-kubernetes-int-or-string: true
                                      default: {}
                                      description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                                      type: object
                                    limits:
                                      additionalProperties:
                                        maxLength: 32
                                        minimum: 0
                                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                        x-kubernetes-int-or-string: true
                                      default: {}
                                      description: What the container may not exceed.
                                      type: object
                                  type: object
                                network:
                                  type: boolean
                                  description: Lets it open connections. If left out it has no network, and a Harbor task
                                    that expects one is refused.
                                user:
                                  maximum: 2147483647
                                  minimum: 0
                                  type: integer
                                  description: The user and group id of its commands. The image's own if left out, which a
                                    `restricted` namespace refuses.
                                workdir:
                                  maxLength: 1024
                                  pattern: ^/
                                  type: string
                                  description: The folder in which commands start. A Harbor task's own, or else the image's,
                                    if left out.
                                env:
                                  additionalProperties:
                                    type: string
                                  default: {}
                                  description: Variables of its commands, in which `${NAME}` stands for one of the job's.
                                    The model can read them.
                                  maxProperties: 128
                                  type: object
                                keepProcesses:
                                  type: boolean
                                  description: Whether the processes that the agent leaves behind run on beside the rewards,
                                    with which they could tamper. If left out, they do only if one of them listens for connections.
                                concurrency:
                                  minimum: 1
                                  type: integer
                                  description: The most containers at a time of each producer. If left out, 16 on one machine,
                                    and on Kubernetes as many as the job's cap allows.
                                startTimeoutSeconds:
                                  default: 600
                                  description: The longest that a start may take, with its image's pull. Time behind the job's
                                    own containers does not count.
                                  exclusiveMinimum: true
                                  type: number
                                  minimum: 0
                              type: object
                              x-kubernetes-validations:
                              - message: set image or imageField, not both
                                rule: '!(has(self.image) && has(self.imageField))'
                            maxTurns:
                              description: The most turns of the model in an episode. If left out it is 8, or 256 calls of
                                a program.
                              minimum: 1
                              type: integer
                            maxResponseTokens:
                              minimum: 1
                              type: integer
                              description: 'The multi-turn response length: the most tokens after the prompt, in all turns
                                and observations together.'
                            maxCallsPerTurn:
                              maximum: 16
                              minimum: 1
                              type: integer
                              description: Runs only this many of a turn's tool calls, from the first. The others get no answer.
                            timeoutSeconds:
                              exclusiveMinimum: true
                              type: number
                              description: Ends an episode after this long, though never during its first turn. It is then
                                scored as it stands.
                              minimum: 0
                            responseTemplate:
                              type: object
                              description: A transformers response template that finds tool calls, for a model whose format
                                is not recognised.
                              x-kubernetes-preserve-unknown-fields: true
                          type: object
                        evaluation:
                          description: 'For an evaluation set: settings that replace those of `spec.evaluation`.'
                          properties:
                            samplesPerPrompt:
                              maximum: 4096
                              minimum: 1
                              type: integer
                              description: Replaces `evaluation.samplesPerPrompt` for this set.
                            temperature:
                              minimum: 0
                              type: number
                              description: Replaces `evaluation.temperature` for this set.
                            topP:
                              exclusiveMinimum: true
                              maximum: 1
                              type: number
                              description: Replaces `evaluation.topP` for this set. 1 turns it off.
                              minimum: 0
                            topK:
                              minimum: 0
                              type: integer
                              description: Replaces `evaluation.topK` for this set. 0 turns it off.
                            maxNewTokens:
                              minimum: 1
                              type: integer
                              description: Replaces `evaluation.maxNewTokens` for this set.
                            maxEpisodeTokens:
                              minimum: 2
                              type: integer
                              description: Replaces `evaluation.maxEpisodeTokens` for this set.
                            groupBy:
                              maxLength: 128
                              pattern: ^[^/=\x00-\x1f]*$
                              type: string
                              description: Replaces `evaluation.groupBy` for this set. An empty text turns it off.
                          type: object
                      type: object
                      x-kubernetes-validations:
                      - message: set path or rows, not both
                        rule: has(self.path) != has(self.rows)
                    maxItems: 64
                    type: array
                  eval:
                    default: []
                    description: Evaluation (validation) sets, each reported under its own name.
                    items:
                      description: One dataset.
                      properties:
                        name:
                          maxLength: 128
                          pattern: ^[A-Za-z0-9_][A-Za-z0-9_./-]*$
                          type: string
                          description: Its name in stats and in the ledger. The name of the file or hub dataset if left out.
                        path:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: A hub id, a file, a folder, a glob or a URL. Files may be JSON Lines, JSON, CSV, TSV,
                            Parquet or Arrow.
                        rows:
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                          description: The rows themselves, in place of `path`.
                        subset:
                          type: string
                          description: The subset of a hub dataset, or the subfolder of a folder.
                        split:
                          type: string
                          description: The split of a hub dataset, or a word in the names of a folder's files. A file, or
                            `rows`, is the one split `train`. Any split may be sliced, as in `train[:80%]`, `train[-500:]`
                            or `train[:10%]+train[20%:]`.
                        encoding:
                          type: string
                          description: The encoding of text files, such as `cp1251`. Needed if it is not UTF-8 or UTF-16,
                            and cannot be detected.
                        limit:
                          minimum: 1
                          type: integer
                          description: Uses only this many rows, from the top.
                        weight:
                          exclusiveMinimum: true
                          type: number
                          description: 'The mixture weight: its share of the training prompts, against the other sources''
                            weights (1 if left out). Where no source has a weight, every row is used once in an epoch.'
                          minimum: 0
                        promptField:
                          type: string
                          description: Replaces `data.promptField` for this source.
                        answerField:
                          type: string
                          description: Replaces `data.answerField` for this source.
                        completionField:
                          type: string
                          description: Replaces `data.completionField` for this source.
                        imagesField:
                          type: string
                          description: Replaces `data.imagesField` for this source. An empty text gives it no images.
                        toolsField:
                          type: string
                          description: Replaces `data.toolsField` for this source.
                        systemPrompt:
                          type: string
                          description: Replaces `data.systemPrompt` for this source.
                        promptTemplate:
                          type: string
                          description: Replaces `data.promptTemplate` for this source.
                        transform:
                          type: string
                          description: Replaces `data.transform` for this source.
                        agent:
                          description: Replaces `spec.agent` for this source. `{}` gives it none.
                          properties:
                            tools:
                              default: []
                              description: 'Tools for function calling: what the model may call.'
                              items:
                                description: Something that the model may call.
                                properties:
                                  builtin:
                                    enum:
                                    - python
                                    - bash
                                    - files
                                    type: string
                                    description: '`python` runs the model''s code in the sandbox. `bash` runs its commands
                                      in the episode''s container, and `files` reads, writes and edits files there.'
                                  function:
                                    type: string
                                    description: '`module:function`: a typed function with a docstring, sync or async. Or
                                      `module:Class`: each episode gets an instance, whose public methods are tools. A tool
                                      of verl''s is such a class too.'
                                  args:
                                    type: object
                                    description: What a class is made with, such as verl's `config` and `tool_schema`.
                                    x-kubernetes-preserve-unknown-fields: true
                                  mcp:
                                    description: A Model Context Protocol (MCP) server.
                                    properties:
                                      command:
                                        items:
                                          type: string
                                        maxItems: 64
                                        minItems: 1
                                        type: array
                                        description: The program and arguments of a server that each producer starts and talks
                                          to over stdio.
                                      url:
                                        maxLength: 2048
                                        pattern: ^https?://
                                        type: string
                                        description: The address of a server that speaks streamable HTTP.
                                      headers:
                                        additionalProperties:
                                          type: string
                                        default: {}
                                        description: HTTP headers, in which `${NAME}` stands for an environment variable.
                                        maxProperties: 32
                                        type: object
                                      tools:
                                        items:
                                          type: string
                                        maxItems: 128
                                        minItems: 1
                                        type: array
                                        description: The server's tools that the model is offered. All if left out.
                                      perEpisode:
                                        type: boolean
                                        description: Gives each episode a server, or over HTTP a session, of its own, which
                                          can hold its state.
                                    type: object
                                    x-kubernetes-validations:
                                    - message: set command or url, not both
                                      rule: has(self.command) != has(self.url)
                                  timeoutSeconds:
                                    exclusiveMinimum: true
                                    type: number
                                    description: The longest that one call may take. If left out, 5 of CPU time for `python`
                                      and 60 for others.
                                    minimum: 0
                                  maxOutputCharacters:
                                    default: 4000
                                    description: Longer output is truncated, and the model is told so.
                                    maximum: 1000000
                                    minimum: 1
                                    type: integer
                                  truncation:
                                    enum:
                                    - left
                                    - middle
                                    - right
                                    type: string
                                    description: Which part of a longer output is cut away. `right`, its end, if left out.
                                  concurrency:
                                    minimum: 1
                                    type: integer
                                    description: The most calls at a time in each producer. If left out, 256 for a sync function
                                      and 1,024 for others.
                                type: object
                                x-kubernetes-validations:
                                - message: set exactly one of builtin, function and mcp
                                  rule: '(has(self.builtin) ? 1 : 0) + (has(self.function) ? 1 : 0) + (has(self.mcp) ? 1 :
                                    0) == 1'
                              maxItems: 32
                              type: array
                            environment:
                              description: A class that answers each of the model's turns that calls no tool. Each episode
                                gets an instance.
                              properties:
                                class:
                                  description: '`module:Class`, with the methods `reset(row)`, `step(text)` and `close()`.'
                                  type: string
                                args:
                                  default: {}
                                  description: Arguments for the class.
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                timeoutSeconds:
                                  default: 60
                                  description: The longest that one call of a method may take. A longer call fails its episode.
                                  exclusiveMinimum: true
                                  type: number
                                  minimum: 0
                                concurrency:
                                  minimum: 1
                                  type: integer
                                  description: The most episodes at a time in each producer. If left out, 256 for a sync class
                                    and 1,024 for an async one.
                              required:
                              - class
                              type: object
                            program:
                              description: Your own agent. It drives each episode, and calls the policy through an OpenAI
                                and Anthropic endpoint.
                              properties:
                                function:
                                  minLength: 1
                                  type: string
                                  description: '`module:function`: `run(row, base_url, api_key)`, sync or async. It returns
                                    what a reward may return, or None to leave the scoring to `rewards`.'
                                command:
                                  items:
                                    type: string
                                  maxItems: 64
                                  minItems: 1
                                  type: array
                                  description: A program and its arguments. It gets the row as JSON on its standard input,
                                    and the endpoint in `OPENAI_BASE_URL`, `OPENAI_API_KEY`, `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`.
                                    If its last line of output is JSON with a `reward`, that is its reward.
                                inContainer:
                                  type: boolean
                                  description: Runs the command inside the episode's container, whose image needs `python3`
                                    for the tunnel to the endpoint.
                                args:
                                  default: {}
                                  description: Settings that the function receives, each under its name.
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                timeoutSeconds:
                                  default: 1200
                                  description: The longest that one run may take, not counting time in the queue. A longer
                                    run is killed, and has failed.
                                  exclusiveMinimum: true
                                  type: number
                                  minimum: 0
                                concurrency:
                                  minimum: 1
                                  type: integer
                                  description: The most runs at a time in each producer. If left out, 64 for a command, 256
                                    for a sync function and 1,024 for an async one.
                                memoryLimit:
                                  default: 4Gi
                                  description: The memory that each of its processes may take, beyond what importing the function
                                    took.
                                  maxLength: 32
                                  minimum: 0
                                  pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                  x-kubernetes-int-or-string: true
                              type: object
                              x-kubernetes-validations:
                              - message: set function or command, not both
                                rule: has(self.function) != has(self.command)
                            container:
                              description: 'A fresh container for each episode: a pod on Kubernetes, and Docker''s or Podman''s
                                on one machine.'
                              properties:
                                image:
                                  maxLength: 1024
                                  pattern: ^[A-Za-z0-9][A-Za-z0-9._:/@-]*$
                                  type: string
                                  description: Its image, which needs `sh` and `tar`. A Harbor task has its own, which this
                                    replaces.
                                imageField:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column that holds each row's image, in place of `image`. A dotted path
                                    reaches into nested columns.
                                resources:
                                  description: Its `cpu`, `memory` and `ephemeral-storage`. If left out, a Harbor task's own,
                                    or else limits of 1 CPU and 2Gi. One machine applies only the limits of `cpu` and `memory`.
                                  properties:
                                    requests:
                                      additionalProperties:
                                        maxLength: 32
                                        minimum: 0
                                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                        x-kubernetes-int-or-string: true
                                      default: {}
                                      description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                                      type: object
                                    limits:
                                      additionalProperties:
                                        maxLength: 32
                                        minimum: 0
                                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                        x-kubernetes-int-or-string: true
                                      default: {}
                                      description: What the container may not exceed.
                                      type: object
                                  type: object
                                network:
                                  type: boolean
                                  description: Lets it open connections. If left out it has no network, and a Harbor task
                                    that expects one is refused.
                                user:
                                  maximum: 2147483647
                                  minimum: 0
                                  type: integer
                                  description: The user and group id of its commands. The image's own if left out, which a
                                    `restricted` namespace refuses.
                                workdir:
                                  maxLength: 1024
                                  pattern: ^/
                                  type: string
                                  description: The folder in which commands start. A Harbor task's own, or else the image's,
                                    if left out.
                                env:
                                  additionalProperties:
                                    type: string
                                  default: {}
                                  description: Variables of its commands, in which `${NAME}` stands for one of the job's.
                                    The model can read them.
                                  maxProperties: 128
                                  type: object
                                keepProcesses:
                                  type: boolean
                                  description: Whether the processes that the agent leaves behind run on beside the rewards,
                                    with which they could tamper. If left out, they do only if one of them listens for connections.
                                concurrency:
                                  minimum: 1
                                  type: integer
                                  description: The most containers at a time of each producer. If left out, 16 on one machine,
                                    and on Kubernetes as many as the job's cap allows.
                                startTimeoutSeconds:
                                  default: 600
                                  description: The longest that a start may take, with its image's pull. Time behind the job's
                                    own containers does not count.
                                  exclusiveMinimum: true
                                  type: number
                                  minimum: 0
                              type: object
                              x-kubernetes-validations:
                              - message: set image or imageField, not both
                                rule: '!(has(self.image) && has(self.imageField))'
                            maxTurns:
                              description: The most turns of the model in an episode. If left out it is 8, or 256 calls of
                                a program.
                              minimum: 1
                              type: integer
                            maxResponseTokens:
                              minimum: 1
                              type: integer
                              description: 'The multi-turn response length: the most tokens after the prompt, in all turns
                                and observations together.'
                            maxCallsPerTurn:
                              maximum: 16
                              minimum: 1
                              type: integer
                              description: Runs only this many of a turn's tool calls, from the first. The others get no answer.
                            timeoutSeconds:
                              exclusiveMinimum: true
                              type: number
                              description: Ends an episode after this long, though never during its first turn. It is then
                                scored as it stands.
                              minimum: 0
                            responseTemplate:
                              type: object
                              description: A transformers response template that finds tool calls, for a model whose format
                                is not recognised.
                              x-kubernetes-preserve-unknown-fields: true
                          type: object
                        evaluation:
                          description: 'For an evaluation set: settings that replace those of `spec.evaluation`.'
                          properties:
                            samplesPerPrompt:
                              maximum: 4096
                              minimum: 1
                              type: integer
                              description: Replaces `evaluation.samplesPerPrompt` for this set.
                            temperature:
                              minimum: 0
                              type: number
                              description: Replaces `evaluation.temperature` for this set.
                            topP:
                              exclusiveMinimum: true
                              maximum: 1
                              type: number
                              description: Replaces `evaluation.topP` for this set. 1 turns it off.
                              minimum: 0
                            topK:
                              minimum: 0
                              type: integer
                              description: Replaces `evaluation.topK` for this set. 0 turns it off.
                            maxNewTokens:
                              minimum: 1
                              type: integer
                              description: Replaces `evaluation.maxNewTokens` for this set.
                            maxEpisodeTokens:
                              minimum: 2
                              type: integer
                              description: Replaces `evaluation.maxEpisodeTokens` for this set.
                            groupBy:
                              maxLength: 128
                              pattern: ^[^/=\x00-\x1f]*$
                              type: string
                              description: Replaces `evaluation.groupBy` for this set. An empty text turns it off.
                          type: object
                      type: object
                      x-kubernetes-validations:
                      - message: set path or rows, not both
                        rule: has(self.path) != has(self.rows)
                    maxItems: 64
                    type: array
                  promptField:
                    default: prompt
                    description: The column that holds the prompt, as text or as messages. A dotted path reaches into nested
                      columns.
                    type: string
                  answerField:
                    default: answer
                    description: The column that holds the answer, or a list of right answers. A dotted path reaches into
                      nested columns.
                    type: string
                  completionField:
                    type: string
                    description: 'For `sft`: the column that holds the reply to learn, as text or as messages. If left out,
                      it is the assistant''s turns in the prompt, or else `completion`.'
                  imagesField:
                    type: string
                    description: 'The column that holds an image or a list of images, for a vision-language model: paths that
                      start at the data file''s folder, URLs, data URIs or bytes. A dotted path reaches into nested columns.'
                  toolsField:
                    type: string
                    description: The column that holds a row's tool schemas, which the model is shown. If left out, it is
                      `tools`, where that holds schemas. An empty text shows none.
                  systemPrompt:
                    type: string
                    description: A system message for every prompt, in place of any that a row has.
                  promptTemplate:
                    type: string
                    description: The user's message, in which `{column}` stands for that column and `{prompt}` for the prompt.
                  transform:
                    type: string
                    description: '`module:function`. It is given each row first, and returns a row, or None to leave it out.'
                  maxPromptTokens:
                    minimum: 1
                    type: integer
                    description: Longer rows are dropped and counted. The tokens of images count too.
                  truncation:
                    enum:
                    - left
                    - middle
                    - right
                    type: string
                    description: Keeps longer rows, and cuts away this part of their tokens, the chat template's included.
                      `left` keeps the end of the prompt. It needs `maxPromptTokens`.
                  shuffle:
                    default: true
                    description: 'Shuffles the rows: takes each epoch in a new order.'
                    type: boolean
                  keepEvalPrompts:
                    default: false
                    description: 'Trains on held-out rows too: those whose prompts are in `eval`, and a folder''s files such
                      as `heldout.jsonl`.'
                    type: boolean
                type: object
                default:
                  train: []
                  eval: []
                  promptField: prompt
                  answerField: answer
                  shuffle: true
              rewards:
                default: []
                description: Reward functions and reward models. An episode's reward is their weighted sum.
                items:
                  description: One part of an episode's reward.
                  properties:
                    type:
                      description: How the episode is scored.
                      enum:
                      - math
                      - exact
                      - regex
                      - code
                      - harbor
                      - model
                      - http
                      - python
                      type: string
                    name:
                      maxLength: 128
                      pattern: ^[A-Za-z0-9_][A-Za-z0-9_./-]*$
                      type: string
                      description: Its name in stats. The name of the function or of the type if left out.
                    weight:
                      default: 1.0
                      description: Its factor in the sum of parts. With 0 it is only reported.
                      type: number
                    sources:
                      items:
                        type: string
                      maxItems: 128
                      minItems: 1
                      type: array
                      description: The names of the sources that it scores. All if left out.
                    function:
                      minLength: 1
                      type: string
                      description: '`module:function`, for type `python`.'
                    model:
                      description: 'The reward model, for type `model`: a sequence classifier, with its own chat template
                        and tokenizer.'
                      properties:
                        name:
                          description: A hub id, or a folder that `from_pretrained` loads.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        revision:
                          maxLength: 256
                          type: string
                          description: A branch, tag or commit on the hub.
                        dtype:
                          default: auto
                          description: 'The compute precision of generation and training. `auto` is bfloat16 on a GPU and
                            float32 on a CPU. This is mixed precision: master weights are always float32.'
                          enum:
                          - auto
                          - float32
                          - bfloat16
                          type: string
                        flashLinearAttention:
                          type: boolean
                          description: Whether gated delta nets use flash-linear-attention's kernels on a GPU, where they
                            pass the start-up check. On if left out. vLLM has kernels of its own.
                        trustRemoteCode:
                          default: false
                          description: Allows the model's own Python code to run.
                          type: boolean
                        chatTemplate:
                          type: string
                          description: A Jinja chat template, in place of the model's own. A reference or a critic reads the
                            policy's tokens, and takes no other.
                        chatTemplateArgs:
                          default: {}
                          description: Variables for the chat template, such as `enable_thinking`. A reference or a critic
                            takes no others.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        configOverrides:
                          default: {}
                          description: Values that replace those in the model's `config.json`. Those for a part, such as `text_config`,
                            are laid over the part's own.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        images:
                          default: false
                          description: 'Shows images to a model that can also train on text alone: Qwen3.5 or Gemma 3. An
                            `imagesField` or a `visionEncoder` implies it. Set it if images come only from tools, agents or
                            parts of messages.'
                          type: boolean
                        imageProcessorArgs:
                          default: {}
                          description: Values that replace the image processor's own, such as `size`, which decides how many
                            tokens an image takes. Only the policy's apply.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        lora:
                          description: 'LoRA: trains a low-rank adapter, and leaves the model''s own weights frozen.'
                          properties:
                            rank:
                              default: 16
                              description: The adapter's rank.
                              maximum: 1024
                              minimum: 1
                              type: integer
                            alpha:
                              default: 32
                              description: 'LoRA''s alpha: the adapter''s output is multiplied by this over the rank.'
                              exclusiveMinimum: true
                              type: number
                              minimum: 0
                            targetModules:
                              items:
                                type: string
                              maxItems: 64
                              type: array
                              description: The linear layers to adapt, such as `q_proj`. All of those in the decoder's layers
                                if left out.
                            targetParameters:
                              items:
                                type: string
                              maxItems: 64
                              minItems: 1
                              type: array
                              description: 'A mixture''s fused tensors of experts to adapt, as in peft: `experts.gate_up_proj`
                                and `experts.down_proj`. Each expert gets an adapter of its own. The experts stay frozen if
                                left out.'
                            path:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: 'A peft adapter to go on training: a folder or a hub id. Its own rank, alpha and
                                targets apply.'
                          type: object
                          x-kubernetes-validations:
                          - message: 'targetModules may be empty only beside targetParameters: leave it out to adapt every
                              linear layer'
                            rule: '!has(self.targetModules) || size(self.targetModules) > 0 || has(self.targetParameters)'
                      required:
                      - name
                      type: object
                    role:
                      description: Pods of its own for `model`, with one copy on each accelerator. Without it, every producer
                        holds a copy.
                      properties:
                        pool:
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                          description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                        resources:
                          description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                            or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators
                            come from `gpus`.
                          properties:
                            requests:
                              additionalProperties:
                                maxLength: 32
                                minimum: 0
                                pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                x-kubernetes-int-or-string: true
                              default: {}
                              description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                              type: object
                            limits:
                              additionalProperties:
                                maxLength: 32
                                minimum: 0
                                pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                x-kubernetes-int-or-string: true
                              default: {}
                              description: What the container may not exceed.
                              type: object
                          type: object
                        sharedMemory:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                          description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the
                            memory limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate
                            if `resources` has no memory.'
                        podTemplate:
                          type: object
                          description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                          x-kubernetes-preserve-unknown-fields: true
                        replicas:
                          default: 1
                          description: How many pods.
                          maximum: 4096
                          minimum: 1
                          type: integer
                        gpus:
                          default: 0
                          description: Accelerators in each pod. With 0 the pod works on its CPUs.
                          maximum: 64
                          minimum: 0
                          type: integer
                      type: object
                    timeoutSeconds:
                      exclusiveMinimum: true
                      type: number
                      description: 'The longest that one call may take, not counting time in the queue: 60 if left out. A
                        longer call fails its group. For type `code` it is the CPU time of one test, 5 if left out, and a
                        longer test is not passed. For type `harbor` it replaces each task''s own limit. For type `model`
                        it includes the wait for a batch, and there is no limit if left out.'
                      minimum: 0
                    concurrency:
                      minimum: 1
                      type: integer
                      description: The most calls at a time in each producer. If left out, 256 for a sync function and 1,024
                        for others.
                    memoryLimit:
                      default: 2Gi
                      description: The memory that a process may take for its calls, beyond what importing the function took.
                        Model-written code has the sandbox's own limit.
                      maxLength: 32
                      minimum: 0
                      pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                      x-kubernetes-int-or-string: true
                    args:
                      default: {}
                      description: Settings of the reward. A function receives each under its name.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - type
                  type: object
                  x-kubernetes-validations:
                  - message: type python needs a function, as in rewards:score, and no other type takes one
                    rule: (self.type == 'python') == has(self.function)
                  - message: 'type model needs a model, as in {name: org/reward-model}, and no other type takes a model or
                      a role'
                    rule: 'self.type == ''model'' ? has(self.model) : !has(self.model) && !has(self.role)'
                maxItems: 32
                type: array
              agent:
                description: 'Multi-turn rollouts: the tools and the environment that answer the model between its turns,
                  or a program.'
                properties:
                  tools:
                    default: []
                    description: 'Tools for function calling: what the model may call.'
                    items:
                      description: Something that the model may call.
                      properties:
                        builtin:
                          enum:
                          - python
                          - bash
                          - files
                          type: string
                          description: '`python` runs the model''s code in the sandbox. `bash` runs its commands in the episode''s
                            container, and `files` reads, writes and edits files there.'
                        function:
                          type: string
                          description: '`module:function`: a typed function with a docstring, sync or async. Or `module:Class`:
                            each episode gets an instance, whose public methods are tools. A tool of verl''s is such a class
                            too.'
                        args:
                          type: object
                          description: What a class is made with, such as verl's `config` and `tool_schema`.
                          x-kubernetes-preserve-unknown-fields: true
                        mcp:
                          description: A Model Context Protocol (MCP) server.
                          properties:
                            command:
                              items:
                                type: string
                              maxItems: 64
                              minItems: 1
                              type: array
                              description: The program and arguments of a server that each producer starts and talks to over
                                stdio.
                            url:
                              maxLength: 2048
                              pattern: ^https?://
                              type: string
                              description: The address of a server that speaks streamable HTTP.
                            headers:
                              additionalProperties:
                                type: string
                              default: {}
                              description: HTTP headers, in which `${NAME}` stands for an environment variable.
                              maxProperties: 32
                              type: object
                            tools:
                              items:
                                type: string
                              maxItems: 128
                              minItems: 1
                              type: array
                              description: The server's tools that the model is offered. All if left out.
                            perEpisode:
                              type: boolean
                              description: Gives each episode a server, or over HTTP a session, of its own, which can hold
                                its state.
                          type: object
                          x-kubernetes-validations:
                          - message: set command or url, not both
                            rule: has(self.command) != has(self.url)
                        timeoutSeconds:
                          exclusiveMinimum: true
                          type: number
                          description: The longest that one call may take. If left out, 5 of CPU time for `python` and 60
                            for others.
                          minimum: 0
                        maxOutputCharacters:
                          default: 4000
                          description: Longer output is truncated, and the model is told so.
                          maximum: 1000000
                          minimum: 1
                          type: integer
                        truncation:
                          enum:
                          - left
                          - middle
                          - right
                          type: string
                          description: Which part of a longer output is cut away. `right`, its end, if left out.
                        concurrency:
                          minimum: 1
                          type: integer
                          description: The most calls at a time in each producer. If left out, 256 for a sync function and
                            1,024 for others.
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of builtin, function and mcp
                        rule: '(has(self.builtin) ? 1 : 0) + (has(self.function) ? 1 : 0) + (has(self.mcp) ? 1 : 0) == 1'
                    maxItems: 32
                    type: array
                  environment:
                    description: A class that answers each of the model's turns that calls no tool. Each episode gets an instance.
                    properties:
                      class:
                        description: '`module:Class`, with the methods `reset(row)`, `step(text)` and `close()`.'
                        type: string
                      args:
                        default: {}
                        description: Arguments for the class.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      timeoutSeconds:
                        default: 60
                        description: The longest that one call of a method may take. A longer call fails its episode.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      concurrency:
                        minimum: 1
                        type: integer
                        description: The most episodes at a time in each producer. If left out, 256 for a sync class and 1,024
                          for an async one.
                    required:
                    - class
                    type: object
                  program:
                    description: Your own agent. It drives each episode, and calls the policy through an OpenAI and Anthropic
                      endpoint.
                    properties:
                      function:
                        minLength: 1
                        type: string
                        description: '`module:function`: `run(row, base_url, api_key)`, sync or async. It returns what a reward
                          may return, or None to leave the scoring to `rewards`.'
                      command:
                        items:
                          type: string
                        maxItems: 64
                        minItems: 1
                        type: array
                        description: A program and its arguments. It gets the row as JSON on its standard input, and the endpoint
                          in `OPENAI_BASE_URL`, `OPENAI_API_KEY`, `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`. If its last
                          line of output is JSON with a `reward`, that is its reward.
                      inContainer:
                        type: boolean
                        description: Runs the command inside the episode's container, whose image needs `python3` for the
                          tunnel to the endpoint.
                      args:
                        default: {}
                        description: Settings that the function receives, each under its name.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      timeoutSeconds:
                        default: 1200
                        description: The longest that one run may take, not counting time in the queue. A longer run is killed,
                          and has failed.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      concurrency:
                        minimum: 1
                        type: integer
                        description: The most runs at a time in each producer. If left out, 64 for a command, 256 for a sync
                          function and 1,024 for an async one.
                      memoryLimit:
                        default: 4Gi
                        description: The memory that each of its processes may take, beyond what importing the function took.
                        maxLength: 32
                        minimum: 0
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                        x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-validations:
                    - message: set function or command, not both
                      rule: has(self.function) != has(self.command)
                  container:
                    description: 'A fresh container for each episode: a pod on Kubernetes, and Docker''s or Podman''s on one
                      machine.'
                    properties:
                      image:
                        maxLength: 1024
                        pattern: ^[A-Za-z0-9][A-Za-z0-9._:/@-]*$
                        type: string
                        description: Its image, which needs `sh` and `tar`. A Harbor task has its own, which this replaces.
                      imageField:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that holds each row's image, in place of `image`. A dotted path reaches into
                          nested columns.
                      resources:
                        description: Its `cpu`, `memory` and `ephemeral-storage`. If left out, a Harbor task's own, or else
                          limits of 1 CPU and 2Gi. One machine applies only the limits of `cpu` and `memory`.
                        properties:
                          requests:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                            type: object
                          limits:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: What the container may not exceed.
                            type: object
                        type: object
                      network:
                        type: boolean
                        description: Lets it open connections. If left out it has no network, and a Harbor task that expects
                          one is refused.
                      user:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: The user and group id of its commands. The image's own if left out, which a `restricted`
                          namespace refuses.
                      workdir:
                        maxLength: 1024
                        pattern: ^/
                        type: string
                        description: The folder in which commands start. A Harbor task's own, or else the image's, if left
                          out.
                      env:
                        additionalProperties:
                          type: string
                        default: {}
                        description: Variables of its commands, in which `${NAME}` stands for one of the job's. The model
                          can read them.
                        maxProperties: 128
                        type: object
                      keepProcesses:
                        type: boolean
                        description: Whether the processes that the agent leaves behind run on beside the rewards, with which
                          they could tamper. If left out, they do only if one of them listens for connections.
                      concurrency:
                        minimum: 1
                        type: integer
                        description: The most containers at a time of each producer. If left out, 16 on one machine, and on
                          Kubernetes as many as the job's cap allows.
                      startTimeoutSeconds:
                        default: 600
                        description: The longest that a start may take, with its image's pull. Time behind the job's own containers
                          does not count.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                    type: object
                    x-kubernetes-validations:
                    - message: set image or imageField, not both
                      rule: '!(has(self.image) && has(self.imageField))'
                  maxTurns:
                    description: The most turns of the model in an episode. If left out it is 8, or 256 calls of a program.
                    minimum: 1
                    type: integer
                  maxResponseTokens:
                    minimum: 1
                    type: integer
                    description: 'The multi-turn response length: the most tokens after the prompt, in all turns and observations
                      together.'
                  maxCallsPerTurn:
                    maximum: 16
                    minimum: 1
                    type: integer
                    description: Runs only this many of a turn's tool calls, from the first. The others get no answer.
                  timeoutSeconds:
                    exclusiveMinimum: true
                    type: number
                    description: Ends an episode after this long, though never during its first turn. It is then scored as
                      it stands.
                    minimum: 0
                  responseTemplate:
                    type: object
                    description: A transformers response template that finds tool calls, for a model whose format is not recognised.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                default:
                  tools: []
                  maxTurns: 8
              sandbox:
                default: auto
                description: Where model-written code runs. `auto` is a sidecar on Kubernetes and bubblewrap elsewhere. With
                  `none` it runs with the job's own files, secrets and network.
                enum:
                - auto
                - none
                type: string
              code:
                description: The user's own Python modules.
                properties:
                  files:
                    additionalProperties:
                      type: string
                    default: {}
                    description: File names and their text.
                    type: object
                  configMap:
                    type: string
                    description: A ConfigMap whose keys are file names.
                type: object
                default:
                  files: {}
              algorithm:
                description: 'The RL algorithm: how rewards become gradients.'
                properties:
                  name:
                    default: grpo
                    description: A preset. The other fields override its parts. `sft` is supervised fine-tuning, on the data's
                      own replies.
                    enum:
                    - grpo
                    - dapo
                    - drgrpo
                    - gspo
                    - cispo
                    - rloo
                    - reinforce++
                    - ppo
                    - distill
                    - sft
                    type: string
                  advantage:
                    description: 'The advantage estimator: how much better than expected each sampled token turned out.'
                    properties:
                      type:
                        enum:
                        - grpo
                        - drgrpo
                        - rloo
                        - reinforce
                        - gae
                        type: string
                        description: '`grpo`: the reward less the group''s mean, over its standard deviation. `drgrpo`: undivided.
                          `rloo`: with a leave-one-out baseline. `reinforce`: the reward. `gae`: generalised advantage estimation
                          (GAE), with a critic.'
                      function:
                        maxLength: 256
                        type: string
                        description: '`module:function`, in place of `type`. It takes a group''s rewards and lengths and returns
                          their advantages.'
                      whiten:
                        type: boolean
                        description: 'Advantage whitening: scales the advantages of a step''s tokens to mean 0 and variance
                          1.'
                      discount:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: 'The discount factor, gamma: it multiplies a reward once for each sampled token further
                          back. 1 if left out.'
                        minimum: 0
                      gaeLambda:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: 'GAE''s lambda: 0 gives one-step TD errors, which trust the critic, and 1 Monte Carlo
                          returns. 0.95 if left out.'
                    type: object
                  loss:
                    description: The policy loss, which is decoupled PPO. The clip, and so its fields, need several updates
                      in a step.
                    properties:
                      type:
                        enum:
                        - ppo
                        - gspo
                        - cispo
                        type: string
                        description: The surrogate. `ppo` clips each token's ratio and `gspo` each episode's. `cispo` keeps
                          clipped gradients.
                      function:
                        maxLength: 256
                        type: string
                        description: '`module:function`, in place of `type`. It takes a micro-batch''s sampled tokens and
                          returns a loss for each.'
                      clipLow:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: 'PPO''s lower clip range, epsilon: the probability ratio is clipped below at 1 minus
                          this.'
                      clipHigh:
                        minimum: 0
                        type: number
                        description: 'PPO''s upper clip range, DAPO''s clip-higher: the probability ratio is clipped above
                          at 1 plus this.'
                      dualClip:
                        exclusiveMinimum: true
                        type: number
                        description: 'Dual-clip PPO: where the advantage is negative, a ratio above this gives no gradient.'
                        minimum: 1
                      normalization:
                        enum:
                        - token
                        - episode
                        - group
                        - constant
                        type: string
                        description: 'Loss aggregation, or what counts equally: each `token`, each `episode` or each `group`.
                          `constant` divides the sum over tokens by the number of episodes times `rollout.maxNewTokens`.'
                      importanceCap:
                        minimum: 1
                        type: number
                        description: 'Truncated importance sampling (TIS): the cap on the weight that corrects an off-policy
                          token. If left out it is 2, or `tokenMask.high`.'
                      importanceLevel:
                        enum:
                        - token
                        - sequence
                        - none
                        type: string
                        description: Whether the importance weight is each `token`'s own, which is the default, their product
                          over the `sequence`, or `none`. The masks apply in any case.
                      tokenMask:
                        description: 'A token mask, as in IcePop: no policy loss where the importance weight, before its cap,
                          leaves a band.'
                        properties:
                          low:
                            default: 0.5
                            description: The least weight that is kept.
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                          high:
                            default: 5.0
                            description: The greatest weight that is kept.
                            exclusiveMinimum: true
                            type: number
                            minimum: 1
                        type: object
                      sequenceMask:
                        description: 'A sequence mask, or rejection sampling: no policy loss for an episode that the engine
                          sampled too differently.'
                        properties:
                          statistic:
                            default: geometricMean
                            description: What is made of its tokens' importance weights w. `k3` is the mean of w - 1 - log
                              w.
                            enum:
                            - geometricMean
                            - product
                            - k3
                            type: string
                          low:
                            default: 0.0
                            description: The least value that is kept.
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                          high:
                            description: The greatest value that is kept, such as 1.001 for the geometric mean, or 0.01 for
                              `k3`.
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                        required:
                        - high
                        type: object
                        x-kubernetes-validations:
                        - message: 'this would mask episodes with no mismatch: high must be over 1, or for k3, low must be
                            0'
                          rule: 'self.statistic == ''k3'' ? self.low == 0.0 : self.high > 1.0'
                      offPolicyMask:
                        exclusiveMinimum: true
                        type: number
                        description: 'Off-policy sequence masking: no policy loss at a negative advantage, in an episode whose
                          tokens the policy now finds less likely than the engine did, by more than this many nats on average.'
                        minimum: 0
                      maskCutOff:
                        type: boolean
                        description: 'Overlong filtering: leaves episodes that were cut off out of the loss, but not out of
                          the baseline.'
                      entropyBonus:
                        minimum: 0
                        type: number
                        description: 'The entropy coefficient: this multiple of the policy''s entropy is subtracted from the
                          loss.'
                    type: object
                  kl:
                    description: 'The KL penalty: a cost for moving away from the reference model.'
                    properties:
                      coefficient:
                        minimum: 0
                        type: number
                        description: 'The KL coefficient, beta: the penalty''s weight. With 0, no reference model is loaded.'
                      placement:
                        enum:
                        - loss
                        - reward
                        type: string
                        description: Whether the penalty is added to the `loss` or taken from each token's `reward`.
                      estimator:
                        enum:
                        - k1
                        - k2
                        - k3
                        type: string
                        description: The KL estimator, which needs only the sampled tokens. `k3` in the loss and `k1` in the
                          reward if left out.
                      target:
                        exclusiveMinimum: true
                        type: number
                        description: 'Adaptive KL control: moves the coefficient after each step, to hold the mean divergence
                          per token near this.'
                        minimum: 0
                    type: object
                  filter:
                    description: 'Dynamic sampling: replaces groups that teach nothing. `{}` drops those whose rewards are
                      all equal.'
                    properties:
                      reward:
                        type: string
                        description: The reward part to judge by. The whole reward if left out.
                      above:
                        type: number
                        description: Keeps instead the groups whose mean reward is above this.
                      below:
                        type: number
                        description: Keeps instead the groups whose mean reward is below this. With `above`, both must hold.
                      retireAbove:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: 'Retires a prompt whose group reaches this accuracy: it is not handed out in later epochs.
                          By itself it drops no group.'
                        minimum: 0
                    type: object
                    x-kubernetes-validations:
                    - message: above must be less than below, or no group could pass
                      rule: '!has(self.above) || !has(self.below) || self.above < self.below'
                  lengthPenalty:
                    description: 'Overlong reward shaping: lowers the reward of an episode whose longest turn nears `rollout.maxNewTokens`.'
                    properties:
                      bufferTokens:
                        minimum: 1
                        type: integer
                        description: 'The overlong buffer: the penalty grows linearly over this many last tokens. A fifth
                          of the limit if left out.'
                      factor:
                        minimum: 0
                        type: number
                        description: The penalty at the limit. If left out it is 1, or under `dapo` half of the range of the
                          step's rewards.
                    type: object
                type: object
                default:
                  name: grpo
              reference:
                description: 'The reference model: the frozen model that `algorithm.kl` compares the policy with.'
                properties:
                  model:
                    description: A model with the policy's vocabulary. `spec.model`, as it was before training, if left out.
                    properties:
                      name:
                        description: A hub id, or a folder that `from_pretrained` loads.
                        maxLength: 1024
                        minLength: 1
                        type: string
                      revision:
                        maxLength: 256
                        type: string
                        description: A branch, tag or commit on the hub.
                      dtype:
                        default: auto
                        description: 'The compute precision of generation and training. `auto` is bfloat16 on a GPU and float32
                          on a CPU. This is mixed precision: master weights are always float32.'
                        enum:
                        - auto
                        - float32
                        - bfloat16
                        type: string
                      flashLinearAttention:
                        type: boolean
                        description: Whether gated delta nets use flash-linear-attention's kernels on a GPU, where they pass
                          the start-up check. On if left out. vLLM has kernels of its own.
                      trustRemoteCode:
                        default: false
                        description: Allows the model's own Python code to run.
                        type: boolean
                      chatTemplate:
                        type: string
                        description: A Jinja chat template, in place of the model's own. A reference or a critic reads the
                          policy's tokens, and takes no other.
                      chatTemplateArgs:
                        default: {}
                        description: Variables for the chat template, such as `enable_thinking`. A reference or a critic takes
                          no others.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      configOverrides:
                        default: {}
                        description: Values that replace those in the model's `config.json`. Those for a part, such as `text_config`,
                          are laid over the part's own.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      images:
                        default: false
                        description: 'Shows images to a model that can also train on text alone: Qwen3.5 or Gemma 3. An `imagesField`
                          or a `visionEncoder` implies it. Set it if images come only from tools, agents or parts of messages.'
                        type: boolean
                      imageProcessorArgs:
                        default: {}
                        description: Values that replace the image processor's own, such as `size`, which decides how many
                          tokens an image takes. Only the policy's apply.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      lora:
                        description: 'LoRA: trains a low-rank adapter, and leaves the model''s own weights frozen.'
                        properties:
                          rank:
                            default: 16
                            description: The adapter's rank.
                            maximum: 1024
                            minimum: 1
                            type: integer
                          alpha:
                            default: 32
                            description: 'LoRA''s alpha: the adapter''s output is multiplied by this over the rank.'
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          targetModules:
                            items:
                              type: string
                            maxItems: 64
                            type: array
                            description: The linear layers to adapt, such as `q_proj`. All of those in the decoder's layers
                              if left out.
                          targetParameters:
                            items:
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: 'A mixture''s fused tensors of experts to adapt, as in peft: `experts.gate_up_proj`
                              and `experts.down_proj`. Each expert gets an adapter of its own. The experts stay frozen if
                              left out.'
                          path:
                            maxLength: 1024
                            minLength: 1
                            type: string
                            description: 'A peft adapter to go on training: a folder or a hub id. Its own rank, alpha and
                              targets apply.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'targetModules may be empty only beside targetParameters: leave it out to adapt every linear
                            layer'
                          rule: '!has(self.targetModules) || size(self.targetModules) > 0 || has(self.targetParameters)'
                    required:
                    - name
                    type: object
                  role:
                    description: Pods of its own. It lives in the consumers' processes if left out.
                    properties:
                      pool:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                      resources:
                        description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                          or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators
                          come from `gpus`.
                        properties:
                          requests:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                            type: object
                          limits:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: What the container may not exceed.
                            type: object
                        type: object
                      sharedMemory:
                        maxLength: 32
                        minimum: 0
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                        x-kubernetes-int-or-string: true
                        description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the memory
                          limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate if
                          `resources` has no memory.'
                      podTemplate:
                        type: object
                        description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                        x-kubernetes-preserve-unknown-fields: true
                      replicas:
                        default: 1
                        description: How many pods.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      gpus:
                        default: 0
                        description: Accelerators in each pod. With 0 the pod works on its CPUs.
                        maximum: 64
                        minimum: 0
                        type: integer
                      parallelism:
                        description: 'Model parallelism: how one copy of the model is split. Data parallelism, with FSDP,
                          takes the other ranks.'
                        properties:
                          tensor:
                            default: 1
                            description: 'Tensor parallelism (TP): the accelerators, or ranks on CPUs, that share each layer.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          pipeline:
                            default: 1
                            description: 'Pipeline parallelism (PP), on a 1F1B schedule: the stages that the layers are divided
                              into.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          sequence:
                            default: 1
                            description: 'Ulysses sequence (context) parallelism: the ranks that share each micro-batch''s
                              tokens.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          replicate:
                            default: 1
                            description: 'Hybrid sharding (HSDP): the replicas of the sharded model. FSDP shards each over
                              its own ranks, and replicas all-reduce their gradients once an update. With one for each pod
                              of a stage, no weights travel between pods.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          expert:
                            default: 1
                            description: 'Expert parallelism (EP), for a mixture: the ranks that divide each layer''s experts,
                              and send each other tokens by all-to-all. It takes no further ranks: they are among those that
                              shard one replica of a stage.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                        type: object
                        default:
                          tensor: 1
                          pipeline: 1
                          sequence: 1
                    type: object
                    x-kubernetes-validations:
                    - message: parallelism's tensor * pipeline * sequence must divide the ranks, which are replicas * gpus
                        (or replicas)
                      rule: '(self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.tensor * self.parallelism.pipeline
                        * self.parallelism.sequence) == 0'
                    - message: 'parallelism.replicate must divide the data-parallel ranks: all ranks / (tensor * pipeline
                        * sequence)'
                      rule: '!has(self.parallelism.replicate) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.tensor
                        * self.parallelism.pipeline * self.parallelism.sequence * self.parallelism.replicate) == 0'
                    - message: 'parallelism.expert must divide the ranks of one replica of a stage: all ranks / (pipeline
                        * replicate)'
                      rule: '!has(self.parallelism.expert) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.pipeline
                        * self.parallelism.expert * (has(self.parallelism.replicate) ? self.parallelism.replicate : 1)) ==
                        0'
                type: object
              critic:
                description: The critic, or value model, which predicts returns for the `gae` advantage, as in `ppo`.
                properties:
                  model:
                    description: A model with the policy's vocabulary, which gets a new value head. `spec.model` if left out.
                    properties:
                      name:
                        description: A hub id, or a folder that `from_pretrained` loads.
                        maxLength: 1024
                        minLength: 1
                        type: string
                      revision:
                        maxLength: 256
                        type: string
                        description: A branch, tag or commit on the hub.
                      dtype:
                        default: auto
                        description: 'The compute precision of generation and training. `auto` is bfloat16 on a GPU and float32
                          on a CPU. This is mixed precision: master weights are always float32.'
                        enum:
                        - auto
                        - float32
                        - bfloat16
                        type: string
                      flashLinearAttention:
                        type: boolean
                        description: Whether gated delta nets use flash-linear-attention's kernels on a GPU, where they pass
                          the start-up check. On if left out. vLLM has kernels of its own.
                      trustRemoteCode:
                        default: false
                        description: Allows the model's own Python code to run.
                        type: boolean
                      chatTemplate:
                        type: string
                        description: A Jinja chat template, in place of the model's own. A reference or a critic reads the
                          policy's tokens, and takes no other.
                      chatTemplateArgs:
                        default: {}
                        description: Variables for the chat template, such as `enable_thinking`. A reference or a critic takes
                          no others.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      configOverrides:
                        default: {}
                        description: Values that replace those in the model's `config.json`. Those for a part, such as `text_config`,
                          are laid over the part's own.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      images:
                        default: false
                        description: 'Shows images to a model that can also train on text alone: Qwen3.5 or Gemma 3. An `imagesField`
                          or a `visionEncoder` implies it. Set it if images come only from tools, agents or parts of messages.'
                        type: boolean
                      imageProcessorArgs:
                        default: {}
                        description: Values that replace the image processor's own, such as `size`, which decides how many
                          tokens an image takes. Only the policy's apply.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      lora:
                        description: 'LoRA: trains a low-rank adapter, and leaves the model''s own weights frozen.'
                        properties:
                          rank:
                            default: 16
                            description: The adapter's rank.
                            maximum: 1024
                            minimum: 1
                            type: integer
                          alpha:
                            default: 32
                            description: 'LoRA''s alpha: the adapter''s output is multiplied by this over the rank.'
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          targetModules:
                            items:
                              type: string
                            maxItems: 64
                            type: array
                            description: The linear layers to adapt, such as `q_proj`. All of those in the decoder's layers
                              if left out.
                          targetParameters:
                            items:
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: 'A mixture''s fused tensors of experts to adapt, as in peft: `experts.gate_up_proj`
                              and `experts.down_proj`. Each expert gets an adapter of its own. The experts stay frozen if
                              left out.'
                          path:
                            maxLength: 1024
                            minLength: 1
                            type: string
                            description: 'A peft adapter to go on training: a folder or a hub id. Its own rank, alpha and
                              targets apply.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'targetModules may be empty only beside targetParameters: leave it out to adapt every linear
                            layer'
                          rule: '!has(self.targetModules) || size(self.targetModules) > 0 || has(self.targetParameters)'
                    required:
                    - name
                    type: object
                  learningRate:
                    default: 1.0e-05
                    description: The peak learning rate. It follows `training.schedule`.
                    minimum: 0
                    type: number
                  warmupSteps:
                    default: 0
                    description: 'Critic warm-up: steps at the start in which only the critic learns.'
                    minimum: 0
                    type: integer
                  valueClip:
                    default: 0.2
                    description: 'Value clipping: how far a value is pushed in one step. It acts only with several updates
                      in a step.'
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  role:
                    description: Pods of its own. It lives in the consumers' processes if left out.
                    properties:
                      pool:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                      resources:
                        description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                          or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators
                          come from `gpus`.
                        properties:
                          requests:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                            type: object
                          limits:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: What the container may not exceed.
                            type: object
                        type: object
                      sharedMemory:
                        maxLength: 32
                        minimum: 0
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                        x-kubernetes-int-or-string: true
                        description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the memory
                          limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate if
                          `resources` has no memory.'
                      podTemplate:
                        type: object
                        description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                        x-kubernetes-preserve-unknown-fields: true
                      replicas:
                        default: 1
                        description: How many pods.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      gpus:
                        default: 0
                        description: Accelerators in each pod. With 0 the pod works on its CPUs.
                        maximum: 64
                        minimum: 0
                        type: integer
                      parallelism:
                        description: 'Model parallelism: how one copy of the model is split. Data parallelism, with FSDP,
                          takes the other ranks.'
                        properties:
                          tensor:
                            default: 1
                            description: 'Tensor parallelism (TP): the accelerators, or ranks on CPUs, that share each layer.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          pipeline:
                            default: 1
                            description: 'Pipeline parallelism (PP), on a 1F1B schedule: the stages that the layers are divided
                              into.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          sequence:
                            default: 1
                            description: 'Ulysses sequence (context) parallelism: the ranks that share each micro-batch''s
                              tokens.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          replicate:
                            default: 1
                            description: 'Hybrid sharding (HSDP): the replicas of the sharded model. FSDP shards each over
                              its own ranks, and replicas all-reduce their gradients once an update. With one for each pod
                              of a stage, no weights travel between pods.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          expert:
                            default: 1
                            description: 'Expert parallelism (EP), for a mixture: the ranks that divide each layer''s experts,
                              and send each other tokens by all-to-all. It takes no further ranks: they are among those that
                              shard one replica of a stage.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                        type: object
                        default:
                          tensor: 1
                          pipeline: 1
                          sequence: 1
                    type: object
                    x-kubernetes-validations:
                    - message: parallelism's tensor * pipeline * sequence must divide the ranks, which are replicas * gpus
                        (or replicas)
                      rule: '(self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.tensor * self.parallelism.pipeline
                        * self.parallelism.sequence) == 0'
                    - message: 'parallelism.replicate must divide the data-parallel ranks: all ranks / (tensor * pipeline
                        * sequence)'
                      rule: '!has(self.parallelism.replicate) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.tensor
                        * self.parallelism.pipeline * self.parallelism.sequence * self.parallelism.replicate) == 0'
                    - message: 'parallelism.expert must divide the ranks of one replica of a stage: all ranks / (pipeline
                        * replicate)'
                      rule: '!has(self.parallelism.expert) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.pipeline
                        * self.parallelism.expert * (has(self.parallelism.replicate) ? self.parallelism.replicate : 1)) ==
                        0'
                type: object
              teacher:
                description: 'On-policy distillation: a frozen model that judges each sampled token. It adds to any algorithm''s
                  advantages.'
                properties:
                  model:
                    description: A model with the policy's tokenizer.
                    properties:
                      name:
                        description: A hub id, or a folder that `from_pretrained` loads.
                        maxLength: 1024
                        minLength: 1
                        type: string
                      revision:
                        maxLength: 256
                        type: string
                        description: A branch, tag or commit on the hub.
                      dtype:
                        default: auto
                        description: 'The compute precision of generation and training. `auto` is bfloat16 on a GPU and float32
                          on a CPU. This is mixed precision: master weights are always float32.'
                        enum:
                        - auto
                        - float32
                        - bfloat16
                        type: string
                      flashLinearAttention:
                        type: boolean
                        description: Whether gated delta nets use flash-linear-attention's kernels on a GPU, where they pass
                          the start-up check. On if left out. vLLM has kernels of its own.
                      trustRemoteCode:
                        default: false
                        description: Allows the model's own Python code to run.
                        type: boolean
                      chatTemplate:
                        type: string
                        description: A Jinja chat template, in place of the model's own. A reference or a critic reads the
                          policy's tokens, and takes no other.
                      chatTemplateArgs:
                        default: {}
                        description: Variables for the chat template, such as `enable_thinking`. A reference or a critic takes
                          no others.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      configOverrides:
                        default: {}
                        description: Values that replace those in the model's `config.json`. Those for a part, such as `text_config`,
                          are laid over the part's own.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      images:
                        default: false
                        description: 'Shows images to a model that can also train on text alone: Qwen3.5 or Gemma 3. An `imagesField`
                          or a `visionEncoder` implies it. Set it if images come only from tools, agents or parts of messages.'
                        type: boolean
                      imageProcessorArgs:
                        default: {}
                        description: Values that replace the image processor's own, such as `size`, which decides how many
                          tokens an image takes. Only the policy's apply.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      lora:
                        description: 'LoRA: trains a low-rank adapter, and leaves the model''s own weights frozen.'
                        properties:
                          rank:
                            default: 16
                            description: The adapter's rank.
                            maximum: 1024
                            minimum: 1
                            type: integer
                          alpha:
                            default: 32
                            description: 'LoRA''s alpha: the adapter''s output is multiplied by this over the rank.'
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          targetModules:
                            items:
                              type: string
                            maxItems: 64
                            type: array
                            description: The linear layers to adapt, such as `q_proj`. All of those in the decoder's layers
                              if left out.
                          targetParameters:
                            items:
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: 'A mixture''s fused tensors of experts to adapt, as in peft: `experts.gate_up_proj`
                              and `experts.down_proj`. Each expert gets an adapter of its own. The experts stay frozen if
                              left out.'
                          path:
                            maxLength: 1024
                            minLength: 1
                            type: string
                            description: 'A peft adapter to go on training: a folder or a hub id. Its own rank, alpha and
                              targets apply.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'targetModules may be empty only beside targetParameters: leave it out to adapt every linear
                            layer'
                          rule: '!has(self.targetModules) || size(self.targetModules) > 0 || has(self.targetParameters)'
                    required:
                    - name
                    type: object
                  weight:
                    default: 1.0
                    description: A token's advantage gains this times the teacher's log-probability less the policy's.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  role:
                    description: Pods of its own. It lives in the consumers' processes if left out.
                    properties:
                      pool:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                      resources:
                        description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                          or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators
                          come from `gpus`.
                        properties:
                          requests:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                            type: object
                          limits:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: What the container may not exceed.
                            type: object
                        type: object
                      sharedMemory:
                        maxLength: 32
                        minimum: 0
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                        x-kubernetes-int-or-string: true
                        description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the memory
                          limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate if
                          `resources` has no memory.'
                      podTemplate:
                        type: object
                        description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                        x-kubernetes-preserve-unknown-fields: true
                      replicas:
                        default: 1
                        description: How many pods.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      gpus:
                        default: 0
                        description: Accelerators in each pod. With 0 the pod works on its CPUs.
                        maximum: 64
                        minimum: 0
                        type: integer
                      parallelism:
                        description: 'Model parallelism: how one copy of the model is split. Data parallelism, with FSDP,
                          takes the other ranks.'
                        properties:
                          tensor:
                            default: 1
                            description: 'Tensor parallelism (TP): the accelerators, or ranks on CPUs, that share each layer.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          pipeline:
                            default: 1
                            description: 'Pipeline parallelism (PP), on a 1F1B schedule: the stages that the layers are divided
                              into.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          sequence:
                            default: 1
                            description: 'Ulysses sequence (context) parallelism: the ranks that share each micro-batch''s
                              tokens.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          replicate:
                            default: 1
                            description: 'Hybrid sharding (HSDP): the replicas of the sharded model. FSDP shards each over
                              its own ranks, and replicas all-reduce their gradients once an update. With one for each pod
                              of a stage, no weights travel between pods.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                          expert:
                            default: 1
                            description: 'Expert parallelism (EP), for a mixture: the ranks that divide each layer''s experts,
                              and send each other tokens by all-to-all. It takes no further ranks: they are among those that
                              shard one replica of a stage.'
                            maximum: 4096
                            minimum: 1
                            type: integer
                        type: object
                        default:
                          tensor: 1
                          pipeline: 1
                          sequence: 1
                    type: object
                    x-kubernetes-validations:
                    - message: parallelism's tensor * pipeline * sequence must divide the ranks, which are replicas * gpus
                        (or replicas)
                      rule: '(self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.tensor * self.parallelism.pipeline
                        * self.parallelism.sequence) == 0'
                    - message: 'parallelism.replicate must divide the data-parallel ranks: all ranks / (tensor * pipeline
                        * sequence)'
                      rule: '!has(self.parallelism.replicate) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.tensor
                        * self.parallelism.pipeline * self.parallelism.sequence * self.parallelism.replicate) == 0'
                    - message: 'parallelism.expert must divide the ranks of one replica of a stage: all ranks / (pipeline
                        * replicate)'
                      rule: '!has(self.parallelism.expert) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.pipeline
                        * self.parallelism.expert * (has(self.parallelism.replicate) ? self.parallelism.replicate : 1)) ==
                        0'
                required:
                - model
                type: object
              visionEncoder:
                description: 'The vision tower: the part of a vision-language model that turns images into embeddings.'
                properties:
                  train:
                    default: false
                    description: Trains the tower and its connector with the policy, at the same learning rate. They are frozen
                      if left out.
                    type: boolean
                  role:
                    description: Pods of its own for a frozen tower, with one copy on each accelerator. It lives in the consumers'
                      processes if left out.
                    properties:
                      pool:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                      resources:
                        description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                          or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators
                          come from `gpus`.
                        properties:
                          requests:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                            type: object
                          limits:
                            additionalProperties:
                              maxLength: 32
                              minimum: 0
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            default: {}
                            description: What the container may not exceed.
                            type: object
                        type: object
                      sharedMemory:
                        maxLength: 32
                        minimum: 0
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                        x-kubernetes-int-or-string: true
                        description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the memory
                          limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate if
                          `resources` has no memory.'
                      podTemplate:
                        type: object
                        description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                        x-kubernetes-preserve-unknown-fields: true
                      replicas:
                        default: 1
                        description: How many pods.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      gpus:
                        default: 0
                        description: Accelerators in each pod. With 0 the pod works on its CPUs.
                        maximum: 64
                        minimum: 0
                        type: integer
                    type: object
                type: object
              rollout:
                description: 'The rollouts: how training episodes are generated.'
                properties:
                  engine:
                    default: auto
                    description: The inference engine. `auto` is vLLM where it is installed and the producers have GPUs, or
                      else transformers.
                    enum:
                    - auto
                    - vllm
                    - transformers
                    type: string
                  samplesPerPrompt:
                    default: 8
                    description: 'The group size: how many episodes are sampled for each prompt. The `grpo`, `drgrpo` and
                      `rloo` advantages compare them with each other, and need at least 2.'
                    maximum: 4096
                    minimum: 1
                    type: integer
                  maxNewTokens:
                    default: 512
                    description: 'The maximum response length: the most tokens that the model may generate in one turn.'
                    minimum: 1
                    type: integer
                  maxEpisodeTokens:
                    minimum: 2
                    type: integer
                    description: The most tokens of an episode, with its prompt and observations. The model's context if left
                      out.
                  temperature:
                    default: 1.0
                    description: The sampling temperature, which the trainer applies too.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  topP:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: Top-p (nucleus) sampling. The trainer normalises over the very tokens that the engine kept.
                    minimum: 0
                  topK:
                    minimum: 2
                    type: integer
                    description: Top-k sampling, likewise. It acts before `topP`.
                  stop:
                    default: []
                    description: 'Stop sequences: texts that end a turn, besides the model''s end-of-sequence tokens.'
                    items:
                      type: string
                    maxItems: 16
                    type: array
                  maxStaleness:
                    maximum: 64
                    minimum: 0
                    type: integer
                    description: 'The staleness (off-policy) bound: how many policy versions old a token may be when it is
                      trained on. 0 is synchronous and on-policy. If left out it is 1, or 0 with `producers.colocate`.'
                  whenStale:
                    default: wait
                    description: What keeps that bound for a slow group. With `wait`, the last step that may train on it waits
                      for it. With `mask`, steps go on without it, and its tokens that are past the bound when it is trained
                      on get no loss.
                    enum:
                    - wait
                    - mask
                    type: string
                  timeoutSeconds:
                    default: 3600
                    description: A group's deadline, for generation and scoring together. A prompt that misses it three times
                      is given up.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  replayRouting:
                    default: false
                    description: 'Routing replay (R3), for a mixture of experts: the trainer gives each token the experts
                      that the engine did.'
                    type: boolean
                  engineArgs:
                    default: {}
                    description: Arguments for the engine, such as vLLM's `gpu_memory_utilization`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  patchWeights:
                    default: true
                    description: 'Sparse weight updates: the engine writes only the elements that changed, wherever its layout
                      allows. If false, it reloads the whole model at each update.'
                    type: boolean
                  mergeLora:
                    type: boolean
                    description: Whether the engine merges `model.lora` into its weights at each update, instead of serving
                      it as an adapter. If left out, vLLM serves it on accelerators, and it is merged elsewhere.
                  discardWeights:
                    default: true
                    description: Whether a colocated engine that must free its weights discards them, and loads the next version
                      as it wakes. If false, it copies them to the host and back.
                    type: boolean
                type: object
                default:
                  engine: auto
                  samplesPerPrompt: 8
                  maxNewTokens: 512
                  temperature: 1.0
                  stop: []
                  timeoutSeconds: 3600.0
                  engineArgs: {}
              training:
                description: The optimiser, and the length of the recommended job.
                properties:
                  steps:
                    minimum: 1
                    type: integer
                    description: How many steps the recommended job trains. With neither this nor `epochs`, it trains for
                      one epoch.
                  epochs:
                    minimum: 1
                    type: integer
                    description: How many times to go through the training data. The last step takes the groups that are left.
                  promptsPerStep:
                    default: 16
                    description: 'The batch size, in prompts: the groups trained on in one step.'
                    minimum: 1
                    type: integer
                  updatesPerStep:
                    minimum: 1
                    type: integer
                    description: 'Mini-batches in a step: its groups are divided into this many, with an optimiser update
                      after each. If left out it is 1, or 4 for `dapo`, `gspo` and `cispo`, whose clips act only from a step''s
                      second update on.'
                  passesPerStep:
                    maximum: 1024
                    minimum: 1
                    type: integer
                    description: 'PPO epochs: how many times a step goes through its mini-batches, in the same order. 1 if
                      left out.'
                  learningRate:
                    default: 1.0e-06
                    description: The peak learning rate.
                    minimum: 0
                    type: number
                  schedule:
                    description: 'The learning-rate schedule: how the rate changes over the run.'
                    properties:
                      type:
                        default: constant
                        description: The decay. `linear` and `cosine` fall towards zero at the last step.
                        enum:
                        - constant
                        - linear
                        - cosine
                        type: string
                      warmupSteps:
                        default: 0
                        description: 'Learning-rate warm-up: steps over which the rate first rises from zero.'
                        minimum: 0
                        type: integer
                      warmupRatio:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: The warm-up as a share of the run's steps, rounded up, in place of `warmupSteps`.
                      minRatio:
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        description: 'The minimum learning rate, as a share of the peak: a decay falls towards this, and not
                          towards zero.'
                        maximum: 1
                    type: object
                    x-kubernetes-validations:
                    - message: set warmupSteps or warmupRatio, not both
                      rule: self.warmupSteps == 0 || !has(self.warmupRatio)
                    - message: 'minRatio needs a decay: set type to linear or cosine'
                      rule: '!has(self.minRatio) || self.type != ''constant'''
                    default:
                      type: constant
                      warmupSteps: 0
                  optimizer:
                    description: AdamW's settings.
                    properties:
                      weightDecay:
                        default: 0.0
                        description: 'Decoupled weight decay: each update shrinks the weights by this times the learning rate.'
                        minimum: 0
                        type: number
                      betas:
                        default:
                        - 0.9
                        - 0.999
                        description: 'Adam''s betas: the decay rates of the moving averages of the gradient and of its square.'
                        items:
                          exclusiveMaximum: true
                          minimum: 0
                          type: number
                          maximum: 1
                        maxItems: 2
                        minItems: 2
                        type: array
                      maxGradNorm:
                        default: 1.0
                        description: 'Gradient clipping: a gradient with a larger norm is scaled down to this one. 0 turns
                          that off.'
                        minimum: 0
                        type: number
                    type: object
                    default:
                      weightDecay: 0.0
                      betas:
                      - 0.9
                      - 0.999
                      maxGradNorm: 1.0
                  maxTokensPerMicrobatch:
                    minimum: 1
                    type: integer
                    description: 'The micro-batch size: tokens that a rank computes at once. Gradients are accumulated, so
                      it changes only memory and speed. A longer episode goes alone. If left out it is 1024 on CPUs, and on
                      accelerators 16384, or less where that is faster than recomputing. Running out of memory lowers it in
                      either case.'
                  activationCheckpointing:
                    type: boolean
                    description: 'Gradient checkpointing: recomputes each layer in the backward pass. If left out, only as
                      many layers are recomputed as memory requires.'
                  syncEveryMicrobatch:
                    type: boolean
                    description: Whether FSDP gathers the weights and reduces the gradients for every micro-batch, which takes
                      the least memory, or once for each update. If left out, accelerators do each of the two once where memory
                      allows.
                  compile:
                    type: boolean
                    description: Compiles the layers and the LM head with `torch.compile`, which fuses all but their matrix
                      products. The result is checked at start-up. On for accelerators if left out.
                  flashAttention:
                    maximum: 4
                    minimum: 2
                    type: integer
                    description: The trainer's version of FlashAttention. 2 comes with torch. If left out, 3 or else 4 is
                      used where it is installed and passes the start-up check.
                  prefetch:
                    default: true
                    description: Packs the next step's micro-batches, and sends them to the ranks, while this step trains.
                      It needs a `rollout.maxStaleness` above 0, and does not change what a step trains on.
                    type: boolean
                  offload:
                    default: false
                    description: CPU offload of the optimiser's state, to host memory. It frees 8 bytes a parameter on the
                      accelerators.
                    type: boolean
                  weightDelta:
                    default: device
                    description: 'How a rank finds each weight version''s delta. `device` compares with the last published
                      weights, which stay on the accelerator: 2 bytes a parameter of its shard in bfloat16. `offload` keeps
                      those in host memory and brings them over for the comparison. `host` copies the weights to the host
                      and compares them there, which is much slower.'
                    enum:
                    - device
                    - offload
                    - host
                    type: string
                  seed:
                    default: 0
                    description: Seeds the order of the data and all sampling.
                    minimum: 0
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: set steps or epochs, but not both
                  rule: '!(has(self.steps) && has(self.epochs))'
                default:
                  promptsPerStep: 16
                  learningRate: 1.0e-06
                  schedule:
                    type: constant
                    warmupSteps: 0
                  optimizer:
                    betas:
                    - 0.9
                    - 0.999
                    maxGradNorm: 1.0
                    weightDecay: 0.0
                  prefetch: true
                  offload: false
                  weightDelta: device
                  seed: 0
              evaluation:
                description: 'For the recommended job: when and how `data.eval` is scored. The sweep evaluates nothing.'
                properties:
                  everySteps:
                    minimum: 1
                    type: integer
                    description: Also evaluates after every this many steps.
                  beforeTraining:
                    default: true
                    description: Also evaluates before the first step, which is the baseline that later results are compared
                      with.
                    type: boolean
                  samplesPerPrompt:
                    default: 1
                    description: Episodes for each evaluation prompt. With several, pass@k is reported too.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  temperature:
                    default: 0.0
                    description: The sampling temperature. 0 is greedy.
                    minimum: 0
                    type: number
                  topP:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: 'Top-p (nucleus) sampling: samples from the likeliest tokens that together have this probability.'
                    minimum: 0
                  topK:
                    minimum: 0
                    type: integer
                    description: 'Top-k sampling: samples from this many of the likeliest tokens. It acts before `topP`, and
                      0 turns it off.'
                  maxNewTokens:
                    minimum: 1
                    type: integer
                    description: 'The maximum response length: the most tokens of one turn. `rollout.maxNewTokens` if left
                      out.'
                  maxEpisodeTokens:
                    minimum: 2
                    type: integer
                    description: The most tokens of an episode, with its prompt and observations. If left out it is `rollout.maxEpisodeTokens`,
                      plus what `maxNewTokens` has over the rollouts'.
                  groupBy:
                    maxLength: 128
                    pattern: ^[^/=\x00-\x1f]*$
                    type: string
                    description: A column, such as `data_source`, for each of whose values the scores are also reported. It
                      may have 64 values in a set. A dotted path reaches into nested columns.
                type: object
                default:
                  samplesPerPrompt: 1
                  temperature: 0.0
              checkpoint:
                description: 'For the recommended job: when its state is saved. The sweep saves only its results.'
                properties:
                  everySteps:
                    minimum: 1
                    type: integer
                    description: Saves after every this many steps.
                  everySeconds:
                    exclusiveMinimum: true
                    type: number
                    description: Saves after the first step that ends this long after the last save. If left out, saves as
                      often as costs 1% of the time, from every 2 to every 15 minutes.
                    minimum: 0
                  keep:
                    default: 2
                    description: How many of the latest checkpoints to keep.
                    minimum: 1
                    type: integer
                  keepBest:
                    description: Also keeps the checkpoints that are best by a stat. With an evaluation's stat, every evaluated
                      step is saved.
                    properties:
                      metric:
                        description: A key of `metrics.jsonl`, such as `eval/test/accuracy`. Its value at a checkpoint's own
                          step counts.
                        maxLength: 512
                        minLength: 1
                        type: string
                      count:
                        default: 1
                        description: How many of the best to keep, besides the latest. Of equals, the earlier is the better.
                        minimum: 1
                        type: integer
                      direction:
                        default: highest
                        description: Which value is best. Use `lowest` for a loss or a length.
                        enum:
                        - highest
                        - lowest
                        type: string
                    required:
                    - metric
                    type: object
                  exportEverySteps:
                    minimum: 1
                    type: integer
                    description: Writes a model folder to `exports/step-N` after every this many steps. These are never pruned.
                  resumeFrom:
                    maxLength: 1024
                    type: string
                    description: Another run's folder, or one of its `checkpoints/step-N`, to continue in this job's own folder.
                  allowRestart:
                    default: false
                    description: Lets a run that has trained steps, but has no checkpoint that loads, start again from its
                      beginning. Its logs and models are kept in `replaced/`. A run that has such a checkpoint resumes as
                      always.
                    type: boolean
                type: object
                default:
                  keep: 2
                  allowRestart: false
              tracking:
                description: 'For the recommended job: what is recorded besides `metrics.jsonl`. The sweep sends nothing anywhere.'
                properties:
                  episodes:
                    description: Which episodes are written to `episodes/`.
                    properties:
                      everySteps:
                        default: 10
                        description: Writes episodes of the first step and of every this many steps.
                        minimum: 1
                        type: integer
                      limit:
                        default: 64
                        description: The most episodes of one step. 0 writes none.
                        minimum: 0
                        type: integer
                    type: object
                    default:
                      everySteps: 10
                      limit: 64
                  wandb:
                    description: Sends every stat to Weights & Biases. Needs the `wandb` extra, and WANDB_API_KEY in `env`
                      or `envFrom`.
                    properties:
                      project:
                        default: rljob
                        description: The project that the run belongs to.
                        maxLength: 128
                        pattern: ^[^/\\#?%:]+$
                        type: string
                      entity:
                        maxLength: 128
                        minLength: 1
                        type: string
                        description: The user or team that owns the project. The key's own if left out.
                      name:
                        maxLength: 128
                        minLength: 1
                        type: string
                        description: The run's name. The job's if left out.
                      group:
                        maxLength: 128
                        minLength: 1
                        type: string
                        description: A name for runs that belong together.
                      tags:
                        default: []
                        description: The run's tags.
                        items:
                          maxLength: 64
                          minLength: 1
                          type: string
                        maxItems: 64
                        type: array
                      mode:
                        default: online
                        description: '`offline` sends nothing, and writes to `wandb/` in the run folder for a later `wandb
                          sync`.'
                        enum:
                        - online
                        - offline
                        type: string
                    type: object
                  tensorboard:
                    description: Writes every stat for TensorBoard; `{}` turns it on. Needs the `tensorboard` extra.
                    properties:
                      path:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: A folder or an fsspec URL that holds this run's events alone. `tensorboard/` in the run
                          folder if left out.
                    type: object
                  trace:
                    description: 'Tracing: the timeline, the torch profiler and tensors'' norms, for slow steps and bad gradients.'
                    properties:
                      maxSpans:
                        default: 20000
                        description: How many of the latest spans `trace.json` keeps. 0 writes no timeline.
                        maximum: 1000000
                        minimum: 0
                        type: integer
                      profileSteps:
                        default: []
                        description: Steps that are trained under the torch profiler, which writes to `traces/step-N/`.
                        items:
                          minimum: 1
                          type: integer
                        maxItems: 64
                        type: array
                      tensorSteps:
                        default: []
                        description: Steps for which each tensor's norm and count of non-finite values are written to `traces/step-N/`.
                        items:
                          minimum: 1
                          type: integer
                        maxItems: 1024
                        type: array
                    type: object
                    default:
                      maxSpans: 20000
                      profileSteps: []
                      tensorSteps: []
                type: object
                default:
                  episodes:
                    everySteps: 10
                    limit: 64
                  trace:
                    maxSpans: 20000
                    profileSteps: []
                    tensorSteps: []
              producers:
                description: 'The rollout workers: the pods that generate and score groups.'
                properties:
                  pool:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                  resources:
                    description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                      or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators come
                      from `gpus`.
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: What the container may not exceed.
                        type: object
                    type: object
                  sharedMemory:
                    maxLength: 32
                    minimum: 0
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the memory
                      limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate if `resources`
                      has no memory.'
                  podTemplate:
                    type: object
                    description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    default: 1
                    description: How many pods. With 0, training waits. With `autoscale`, how many a job starts with.
                    maximum: 4096
                    minimum: 0
                    type: integer
                  gpus:
                    default: 0
                    description: Accelerators in each pod. With 0 the pod works on its CPUs.
                    maximum: 64
                    minimum: 0
                    type: integer
                  parallelism:
                    description: 'Model parallelism: how an engine is split over a pod''s accelerators.'
                    properties:
                      tensor:
                        default: 1
                        description: 'Tensor parallelism (TP): the accelerators, or ranks on CPUs, that share each layer.'
                        maximum: 64
                        minimum: 1
                        type: integer
                    type: object
                    default:
                      tensor: 1
                  autoscale:
                    description: 'Autoscaling: on Kubernetes, resizes the producers within these bounds, to what keeps the
                      consumers busy.'
                    properties:
                      minReplicas:
                        default: 1
                        description: The fewest pods.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      maxReplicas:
                        description: The most pods.
                        maximum: 4096
                        minimum: 1
                        type: integer
                    required:
                    - maxReplicas
                    type: object
                    x-kubernetes-validations:
                    - message: minReplicas must not exceed maxReplicas
                      rule: self.minReplicas <= self.maxReplicas
                  colocate:
                    default: false
                    description: 'Colocation (a hybrid engine): the producers have no pods, and take turns on the consumers''
                      accelerators.'
                    type: boolean
                  offload:
                    default: false
                    description: With `colocate`, each side frees all its weights and state for the other's turn. Otherwise
                      what fits stays on the accelerators.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: 'parallelism.tensor must divide gpus: an engine''s accelerators are in one pod'
                  rule: self.colocate || self.parallelism.tensor == 1 || (self.gpus > 0 && self.gpus % self.parallelism.tensor
                    == 0)
                - message: 'with colocate the producers live in the consumers'' pods: remove every other field but parallelism
                    and offload'
                  rule: '!self.colocate || self.replicas == 1 && self.gpus == 0 && !has(self.autoscale) && !has(self.pool)
                    && !has(self.resources) && !has(self.sharedMemory) && !has(self.podTemplate)'
                - message: 'offload is for colocated producers: set colocate, or remove it'
                  rule: self.colocate || !has(self.offload) || !self.offload
                default:
                  replicas: 1
                  gpus: 0
                  parallelism:
                    tensor: 1
                  colocate: false
              consumers:
                description: 'The trainers: the pods that compute gradients and update the weights.'
                properties:
                  pool:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                  resources:
                    description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                      or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators come
                      from `gpus`.
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: What the container may not exceed.
                        type: object
                    type: object
                  sharedMemory:
                    maxLength: 32
                    minimum: 0
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the memory
                      limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate if `resources`
                      has no memory.'
                  podTemplate:
                    type: object
                    description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    default: 1
                    description: How many pods.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  gpus:
                    default: 0
                    description: Accelerators in each pod. With 0 the pod works on its CPUs.
                    maximum: 64
                    minimum: 0
                    type: integer
                  parallelism:
                    description: 'Model parallelism: how one copy of the model is split. Data parallelism, with FSDP, takes
                      the other ranks.'
                    properties:
                      tensor:
                        default: 1
                        description: 'Tensor parallelism (TP): the accelerators, or ranks on CPUs, that share each layer.'
                        maximum: 64
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: 'Pipeline parallelism (PP), on a 1F1B schedule: the stages that the layers are divided
                          into.'
                        maximum: 64
                        minimum: 1
                        type: integer
                      sequence:
                        default: 1
                        description: 'Ulysses sequence (context) parallelism: the ranks that share each micro-batch''s tokens.'
                        maximum: 64
                        minimum: 1
                        type: integer
                      replicate:
                        default: 1
                        description: 'Hybrid sharding (HSDP): the replicas of the sharded model. FSDP shards each over its
                          own ranks, and replicas all-reduce their gradients once an update. With one for each pod of a stage,
                          no weights travel between pods.'
                        maximum: 4096
                        minimum: 1
                        type: integer
                      expert:
                        default: 1
                        description: 'Expert parallelism (EP), for a mixture: the ranks that divide each layer''s experts,
                          and send each other tokens by all-to-all. It takes no further ranks: they are among those that shard
                          one replica of a stage.'
                        maximum: 4096
                        minimum: 1
                        type: integer
                    type: object
                    default:
                      tensor: 1
                      pipeline: 1
                      sequence: 1
                type: object
                x-kubernetes-validations:
                - message: parallelism's tensor * pipeline * sequence must divide the ranks, which are replicas * gpus (or
                    replicas)
                  rule: '(self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.tensor * self.parallelism.pipeline
                    * self.parallelism.sequence) == 0'
                - message: 'parallelism.replicate must divide the data-parallel ranks: all ranks / (tensor * pipeline * sequence)'
                  rule: '!has(self.parallelism.replicate) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.tensor
                    * self.parallelism.pipeline * self.parallelism.sequence * self.parallelism.replicate) == 0'
                - message: 'parallelism.expert must divide the ranks of one replica of a stage: all ranks / (pipeline * replicate)'
                  rule: '!has(self.parallelism.expert) || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % (self.parallelism.pipeline
                    * self.parallelism.expert * (has(self.parallelism.replicate) ? self.parallelism.replicate : 1)) == 0'
                default:
                  replicas: 1
                  gpus: 0
                  parallelism:
                    pipeline: 1
                    sequence: 1
                    tensor: 1
              driver:
                description: The pod that checks the job and then leads it.
                properties:
                  pool:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                  resources:
                    description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                      or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators come
                      from `gpus`.
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: What the container may not exceed.
                        type: object
                    type: object
                  sharedMemory:
                    maxLength: 32
                    minimum: 0
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the memory
                      limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate if `resources`
                      has no memory.'
                  podTemplate:
                    type: object
                    description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                default: {}
              head:
                description: The pod of Ray's head.
                properties:
                  pool:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The name of a node pool, from `nodePools` or from the chart. Any node if left out.
                  resources:
                    description: CPU and memory of each pod. If left out, it requests 2 CPUs and 8Gi for each accelerator,
                      or else 250m and 1Gi, and more memory and disk where the preflight estimates more. Accelerators come
                      from `gpus`.
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: What the container may not exceed.
                        type: object
                    type: object
                  sharedMemory:
                    maxLength: 32
                    minimum: 0
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: 'The size of `/dev/shm`, which holds Ray''s object store. If left out: half of the memory
                      limit, or else 64Gi for each accelerator, or else 2Gi. It grows with the preflight''s estimate if `resources`
                      has no memory.'
                  podTemplate:
                    type: object
                    description: A strategic merge patch for these pods, applied last. Our container is named `main`.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                default: {}
              nodePools:
                default: []
                description: Node pools besides the chart's, where the chart allows them.
                items:
                  description: A named kind of node.
                  properties:
                    name:
                      description: What a role's `pool` refers to.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    nodeSelector:
                      additionalProperties:
                        type: string
                      default: {}
                      description: Labels that the nodes have.
                      type: object
                    tolerations:
                      default: []
                      description: Taints that the nodes have.
                      items:
                        description: 'A toleration: a taint that does not keep pods off a node.'
                        properties:
                          key:
                            type: string
                            description: The taint's key. Every key if left out.
                          operator:
                            enum:
                            - Equal
                            - Exists
                            type: string
                            description: '`Equal` compares the value too, and is assumed if left out.'
                          value:
                            type: string
                            description: The taint's value.
                          effect:
                            enum:
                            - NoSchedule
                            - PreferNoSchedule
                            - NoExecute
                            type: string
                            description: The taint's effect. Every effect if left out.
                          tolerationSeconds:
                            type: integer
                            description: How long a pod stays on a node with a `NoExecute` taint.
                        type: object
                      maxItems: 32
                      type: array
                    accelerator:
                      default: nvidia.com/gpu
                      description: The resource that `gpus` counts, such as `amd.com/gpu` or `huawei.com/Ascend910`.
                      maxLength: 253
                      pattern: ^[a-z0-9][-.a-z0-9]*/[-._A-Za-z0-9]+$
                      type: string
                    acceleratorMemory:
                      maxLength: 32
                      minimum: 0
                      pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                      x-kubernetes-int-or-string: true
                      description: The memory of one accelerator, such as `80Gi`. With it, the preflight warns of a role that
                        cannot fit.
                    spot:
                      default: false
                      description: Spot (preemptible) nodes. Pods tolerate the clouds' spot taints, and leave a lost node
                        after 10 s, not 60.
                      type: boolean
                    topology:
                      description: 'Topology-aware scheduling by Kueue: keeps each role''s pods close together. It needs a
                        queue.'
                      properties:
                        required:
                          maxLength: 253
                          pattern: ^([a-z0-9][-.a-z0-9]*/)?[A-Za-z0-9]([-._A-Za-z0-9]*[A-Za-z0-9])?$
                          type: string
                          description: A node label, such as that of a rack. A role waits until its pods fit on nodes that
                            share its value.
                        preferred:
                          maxLength: 253
                          pattern: ^([a-z0-9][-.a-z0-9]*/)?[A-Za-z0-9]([-._A-Za-z0-9]*[A-Za-z0-9])?$
                          type: string
                          description: The same, but a role that does not fit there is spread over the next wider level.
                      type: object
                      x-kubernetes-validations:
                      - message: set either required or preferred
                        rule: has(self.required) != has(self.preferred)
                    deviceClass:
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                      description: 'Dynamic resource allocation (DRA): a DeviceClass such as `gpu.nvidia.com`. A pod then
                        claims `gpus` devices of it, in place of the resource `accelerator`. It needs Kubernetes 1.34.'
                    resourceClaimTemplate:
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                      description: The same with a ResourceClaimTemplate for one accelerator, in the job's namespace. A pod
                        gets `gpus` claims.
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set deviceClass or resourceClaimTemplate, not both
                    rule: '!(has(self.deviceClass) && has(self.resourceClaimTemplate))'
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              storage:
                description: Where the run folder is. A job on a cluster needs a claim or a URL.
                properties:
                  persistentVolumeClaim:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A claim, mounted at `/storage`. It must be ReadWriteMany unless all pods share a node.
                  uri:
                    maxLength: 1024
                    pattern: ^[a-z][a-z0-9+]*://.+$
                    type: string
                    description: An fsspec URL such as `s3://bucket/runs`, in place of a claim.
                  path:
                    maxLength: 512
                    minLength: 1
                    type: string
                    description: The run folder within the claim or under the URL. `NAMESPACE/NAME` if left out. It must begin
                      with `NAMESPACE/`, unless the chart allows any.
                  cache:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A claim for hub downloads, which the namespace's pods and jobs share. Without it each pod
                      downloads the model.
                type: object
                x-kubernetes-validations:
                - message: set persistentVolumeClaim or uri, not both
                  rule: '!(has(self.persistentVolumeClaim) && has(self.uri))'
                - message: path must be relative, with no '..' in it
                  rule: '!has(self.path) || !(self.path.startsWith(''/'') || (''/'' + self.path + ''/'').contains(''/../''))'
                default: {}
              scheduling:
                description: How the job competes for nodes.
                properties:
                  queue:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A Kueue LocalQueue. The job's Ray cluster waits there until it is admitted. The chart's if
                      left out.
                  priorityClassName:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: The PriorityClass of every pod, which Kueue uses too.
                type: object
                default: {}
              image:
                maxLength: 1024
                pattern: ^\S+$
                type: string
                description: The image of every pod. The chart's runtime image if left out.
              env:
                default: []
                description: Environment variables of every pod.
                items:
                  description: An environment variable, as in a container.
                  properties:
                    name:
                      description: Its name.
                      maxLength: 253
                      minLength: 1
                      type: string
                    value:
                      type: string
                      description: Its value.
                    valueFrom:
                      type: object
                      description: 'Where its value comes from, such as `secretKeyRef: {name: hub, key: token}`.'
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set value or valueFrom, not both
                    rule: '!(has(self.value) && has(self.valueFrom))'
                maxItems: 256
                type: array
              envFrom:
                default: []
                description: 'Secrets and ConfigMaps whose keys become environment variables of every pod, such as `secretRef:
                  {name: s3}`.'
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 32
                type: array
              podTemplate:
                type: object
                description: A strategic merge patch for every pod, applied before the role's own. Our container is named
                  `main`.
                x-kubernetes-preserve-unknown-fields: true
              sweep:
                description: What to measure. Every combination of the axes is a setup. An axis that is left out has the job's
                  own value.
                properties:
                  models:
                    default: []
                    description: Values of `model`.
                    items:
                      description: A model that transformers loads.
                      properties:
                        name:
                          description: A hub id, or a folder that `from_pretrained` loads.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        revision:
                          maxLength: 256
                          type: string
                          description: A branch, tag or commit on the hub.
                        dtype:
                          default: auto
                          description: 'The compute precision of generation and training. `auto` is bfloat16 on a GPU and
                            float32 on a CPU. This is mixed precision: master weights are always float32.'
                          enum:
                          - auto
                          - float32
                          - bfloat16
                          type: string
                        flashLinearAttention:
                          type: boolean
                          description: Whether gated delta nets use flash-linear-attention's kernels on a GPU, where they
                            pass the start-up check. On if left out. vLLM has kernels of its own.
                        trustRemoteCode:
                          default: false
                          description: Allows the model's own Python code to run.
                          type: boolean
                        chatTemplate:
                          type: string
                          description: A Jinja chat template, in place of the model's own. A reference or a critic reads the
                            policy's tokens, and takes no other.
                        chatTemplateArgs:
                          default: {}
                          description: Variables for the chat template, such as `enable_thinking`. A reference or a critic
                            takes no others.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        configOverrides:
                          default: {}
                          description: Values that replace those in the model's `config.json`. Those for a part, such as `text_config`,
                            are laid over the part's own.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        images:
                          default: false
                          description: 'Shows images to a model that can also train on text alone: Qwen3.5 or Gemma 3. An
                            `imagesField` or a `visionEncoder` implies it. Set it if images come only from tools, agents or
                            parts of messages.'
                          type: boolean
                        imageProcessorArgs:
                          default: {}
                          description: Values that replace the image processor's own, such as `size`, which decides how many
                            tokens an image takes. Only the policy's apply.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        lora:
                          description: 'LoRA: trains a low-rank adapter, and leaves the model''s own weights frozen.'
                          properties:
                            rank:
                              default: 16
                              description: The adapter's rank.
                              maximum: 1024
                              minimum: 1
                              type: integer
                            alpha:
                              default: 32
                              description: 'LoRA''s alpha: the adapter''s output is multiplied by this over the rank.'
                              exclusiveMinimum: true
                              type: number
                              minimum: 0
                            targetModules:
                              items:
                                type: string
                              maxItems: 64
                              type: array
                              description: The linear layers to adapt, such as `q_proj`. All of those in the decoder's layers
                                if left out.
                            targetParameters:
                              items:
                                type: string
                              maxItems: 64
                              minItems: 1
                              type: array
                              description: 'A mixture''s fused tensors of experts to adapt, as in peft: `experts.gate_up_proj`
                                and `experts.down_proj`. Each expert gets an adapter of its own. The experts stay frozen if
                                left out.'
                            path:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: 'A peft adapter to go on training: a folder or a hub id. Its own rank, alpha and
                                targets apply.'
                          type: object
                          x-kubernetes-validations:
                          - message: 'targetModules may be empty only beside targetParameters: leave it out to adapt every
                              linear layer'
                            rule: '!has(self.targetModules) || size(self.targetModules) > 0 || has(self.targetParameters)'
                      required:
                      - name
                      type: object
                    maxItems: 32
                    type: array
                  datasets:
                    default: []
                    description: Real prompts, or synthetic prompt and answer lengths.
                    items:
                      description: Real prompts, or random tokens of set lengths. With only a name, it is the job's own `data.train`.
                      properties:
                        name:
                          maxLength: 128
                          pattern: ^[A-Za-z0-9_][A-Za-z0-9_./-]*$
                          type: string
                          description: Its name in the results.
                        source:
                          description: Real prompts, in place of `data.train`. They are answered and scored as in the job.
                          properties:
                            name:
                              maxLength: 128
                              pattern: ^[A-Za-z0-9_][A-Za-z0-9_./-]*$
                              type: string
                              description: Its name in stats and in the ledger. The name of the file or hub dataset if left
                                out.
                            path:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: A hub id, a file, a folder, a glob or a URL. Files may be JSON Lines, JSON, CSV,
                                TSV, Parquet or Arrow.
                            rows:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              type: array
                              description: The rows themselves, in place of `path`.
                            subset:
                              type: string
                              description: The subset of a hub dataset, or the subfolder of a folder.
                            split:
                              type: string
                              description: The split of a hub dataset, or a word in the names of a folder's files. A file,
                                or `rows`, is the one split `train`. Any split may be sliced, as in `train[:80%]`, `train[-500:]`
                                or `train[:10%]+train[20%:]`.
                            encoding:
                              type: string
                              description: The encoding of text files, such as `cp1251`. Needed if it is not UTF-8 or UTF-16,
                                and cannot be detected.
                            limit:
                              minimum: 1
                              type: integer
                              description: Uses only this many rows, from the top.
                            weight:
                              exclusiveMinimum: true
                              type: number
                              description: 'The mixture weight: its share of the training prompts, against the other sources''
                                weights (1 if left out). Where no source has a weight, every row is used once in an epoch.'
                              minimum: 0
                            promptField:
                              type: string
                              description: Replaces `data.promptField` for this source.
                            answerField:
                              type: string
                              description: Replaces `data.answerField` for this source.
                            completionField:
                              type: string
                              description: Replaces `data.completionField` for this source.
                            imagesField:
                              type: string
                              description: Replaces `data.imagesField` for this source. An empty text gives it no images.
                            toolsField:
                              type: string
                              description: Replaces `data.toolsField` for this source.
                            systemPrompt:
                              type: string
                              description: Replaces `data.systemPrompt` for this source.
                            promptTemplate:
                              type: string
                              description: Replaces `data.promptTemplate` for this source.
                            transform:
                              type: string
                              description: Replaces `data.transform` for this source.
                            agent:
                              description: Replaces `spec.agent` for this source. `{}` gives it none.
                              properties:
                                tools:
                                  default: []
                                  description: 'Tools for function calling: what the model may call.'
                                  items:
                                    description: Something that the model may call.
                                    properties:
                                      builtin:
                                        enum:
                                        - python
                                        - bash
                                        - files
                                        type: string
                                        description: '`python` runs the model''s code in the sandbox. `bash` runs its commands
                                          in the episode''s container, and `files` reads, writes and edits files there.'
                                      function:
                                        type: string
                                        description: '`module:function`: a typed function with a docstring, sync or async.
                                          Or `module:Class`: each episode gets an instance, whose public methods are tools.
                                          A tool of verl''s is such a class too.'
                                      args:
                                        type: object
                                        description: What a class is made with, such as verl's `config` and `tool_schema`.
                                        x-kubernetes-preserve-unknown-fields: true
                                      mcp:
                                        description: A Model Context Protocol (MCP) server.
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            maxItems: 64
                                            minItems: 1
                                            type: array
                                            description: The program and arguments of a server that each producer starts and
                                              talks to over stdio.
                                          url:
                                            maxLength: 2048
                                            pattern: ^https?://
                                            type: string
                                            description: The address of a server that speaks streamable HTTP.
                                          headers:
                                            additionalProperties:
                                              type: string
                                            default: {}
                                            description: HTTP headers, in which `${NAME}` stands for an environment variable.
                                            maxProperties: 32
                                            type: object
                                          tools:
                                            items:
                                              type: string
                                            maxItems: 128
                                            minItems: 1
                                            type: array
                                            description: The server's tools that the model is offered. All if left out.
                                          perEpisode:
                                            type: boolean
                                            description: Gives each episode a server, or over HTTP a session, of its own,
                                              which can hold its state.
                                        type: object
                                        x-kubernetes-validations:
                                        - message: set command or url, not both
                                          rule: has(self.command) != has(self.url)
                                      timeoutSeconds:
                                        exclusiveMinimum: true
                                        type: number
                                        description: The longest that one call may take. If left out, 5 of CPU time for `python`
                                          and 60 for others.
                                        minimum: 0
                                      maxOutputCharacters:
                                        default: 4000
                                        description: Longer output is truncated, and the model is told so.
                                        maximum: 1000000
                                        minimum: 1
                                        type: integer
                                      truncation:
                                        enum:
                                        - left
                                        - middle
                                        - right
                                        type: string
                                        description: Which part of a longer output is cut away. `right`, its end, if left
                                          out.
                                      concurrency:
                                        minimum: 1
                                        type: integer
                                        description: The most calls at a time in each producer. If left out, 256 for a sync
                                          function and 1,024 for others.
                                    type: object
                                    x-kubernetes-validations:
                                    - message: set exactly one of builtin, function and mcp
                                      rule: '(has(self.builtin) ? 1 : 0) + (has(self.function) ? 1 : 0) + (has(self.mcp) ?
                                        1 : 0) == 1'
                                  maxItems: 32
                                  type: array
                                environment:
                                  description: A class that answers each of the model's turns that calls no tool. Each episode
                                    gets an instance.
                                  properties:
                                    class:
                                      description: '`module:Class`, with the methods `reset(row)`, `step(text)` and `close()`.'
                                      type: string
                                    args:
                                      default: {}
                                      description: Arguments for the class.
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                    timeoutSeconds:
                                      default: 60
                                      description: The longest that one call of a method may take. A longer call fails its
                                        episode.
                                      exclusiveMinimum: true
                                      type: number
                                      minimum: 0
                                    concurrency:
                                      minimum: 1
                                      type: integer
                                      description: The most episodes at a time in each producer. If left out, 256 for a sync
                                        class and 1,024 for an async one.
                                  required:
                                  - class
                                  type: object
                                program:
                                  description: Your own agent. It drives each episode, and calls the policy through an OpenAI
                                    and Anthropic endpoint.
                                  properties:
                                    function:
                                      minLength: 1
                                      type: string
                                      description: '`module:function`: `run(row, base_url, api_key)`, sync or async. It returns
                                        what a reward may return, or None to leave the scoring to `rewards`.'
                                    command:
                                      items:
                                        type: string
                                      maxItems: 64
                                      minItems: 1
                                      type: array
                                      description: A program and its arguments. It gets the row as JSON on its standard input,
                                        and the endpoint in `OPENAI_BASE_URL`, `OPENAI_API_KEY`, `ANTHROPIC_BASE_URL` and
                                        `ANTHROPIC_API_KEY`. If its last line of output is JSON with a `reward`, that is its
                                        reward.
                                    inContainer:
                                      type: boolean
                                      description: Runs the command inside the episode's container, whose image needs `python3`
                                        for the tunnel to the endpoint.
                                    args:
                                      default: {}
                                      description: Settings that the function receives, each under its name.
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                    timeoutSeconds:
                                      default: 1200
                                      description: The longest that one run may take, not counting time in the queue. A longer
                                        run is killed, and has failed.
                                      exclusiveMinimum: true
                                      type: number
                                      minimum: 0
                                    concurrency:
                                      minimum: 1
                                      type: integer
                                      description: The most runs at a time in each producer. If left out, 64 for a command,
                                        256 for a sync function and 1,024 for an async one.
                                    memoryLimit:
                                      default: 4Gi
                                      description: The memory that each of its processes may take, beyond what importing the
                                        function took.
                                      maxLength: 32
                                      minimum: 0
                                      pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                      x-kubernetes-int-or-string: true
                                  type: object
                                  x-kubernetes-validations:
                                  - message: set function or command, not both
                                    rule: has(self.function) != has(self.command)
                                container:
                                  description: 'A fresh container for each episode: a pod on Kubernetes, and Docker''s or
                                    Podman''s on one machine.'
                                  properties:
                                    image:
                                      maxLength: 1024
                                      pattern: ^[A-Za-z0-9][A-Za-z0-9._:/@-]*$
                                      type: string
                                      description: Its image, which needs `sh` and `tar`. A Harbor task has its own, which
                                        this replaces.
                                    imageField:
                                      maxLength: 256
                                      minLength: 1
                                      type: string
                                      description: The column that holds each row's image, in place of `image`. A dotted path
                                        reaches into nested columns.
                                    resources:
                                      description: Its `cpu`, `memory` and `ephemeral-storage`. If left out, a Harbor task's
                                        own, or else limits of 1 CPU and 2Gi. One machine applies only the limits of `cpu`
                                        and `memory`.
                                      properties:
                                        requests:
                                          additionalProperties:
                                            maxLength: 32
                                            minimum: 0
                                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                            x-kubernetes-int-or-string: true
                                          default: {}
                                          description: 'What the scheduler sets aside, such as `cpu: 8` and `memory: 64Gi`.'
                                          type: object
                                        limits:
                                          additionalProperties:
                                            maxLength: 32
                                            minimum: 0
                                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                            x-kubernetes-int-or-string: true
                                          default: {}
                                          description: What the container may not exceed.
                                          type: object
                                      type: object
                                    network:
                                      type: boolean
                                      description: Lets it open connections. If left out it has no network, and a Harbor task
                                        that expects one is refused.
                                    user:
                                      maximum: 2147483647
                                      minimum: 0
                                      type: integer
                                      description: The user and group id of its commands. The image's own if left out, which
                                        a `restricted` namespace refuses.
                                    workdir:
                                      maxLength: 1024
                                      pattern: ^/
                                      type: string
                                      description: The folder in which commands start. A Harbor task's own, or else the image's,
                                        if left out.
                                    env:
                                      additionalProperties:
                                        type: string
                                      default: {}
                                      description: Variables of its commands, in which `${NAME}` stands for one of the job's.
                                        The model can read them.
                                      maxProperties: 128
                                      type: object
                                    keepProcesses:
                                      type: boolean
                                      description: Whether the processes that the agent leaves behind run on beside the rewards,
                                        with which they could tamper. If left out, they do only if one of them listens for
                                        connections.
                                    concurrency:
                                      minimum: 1
                                      type: integer
                                      description: The most containers at a time of each producer. If left out, 16 on one
                                        machine, and on Kubernetes as many as the job's cap allows.
                                    startTimeoutSeconds:
                                      default: 600
                                      description: The longest that a start may take, with its image's pull. Time behind the
                                        job's own containers does not count.
                                      exclusiveMinimum: true
                                      type: number
                                      minimum: 0
                                  type: object
                                  x-kubernetes-validations:
                                  - message: set image or imageField, not both
                                    rule: '!(has(self.image) && has(self.imageField))'
                                maxTurns:
                                  description: The most turns of the model in an episode. If left out it is 8, or 256 calls
                                    of a program.
                                  minimum: 1
                                  type: integer
                                maxResponseTokens:
                                  minimum: 1
                                  type: integer
                                  description: 'The multi-turn response length: the most tokens after the prompt, in all turns
                                    and observations together.'
                                maxCallsPerTurn:
                                  maximum: 16
                                  minimum: 1
                                  type: integer
                                  description: Runs only this many of a turn's tool calls, from the first. The others get
                                    no answer.
                                timeoutSeconds:
                                  exclusiveMinimum: true
                                  type: number
                                  description: Ends an episode after this long, though never during its first turn. It is
                                    then scored as it stands.
                                  minimum: 0
                                responseTemplate:
                                  type: object
                                  description: A transformers response template that finds tool calls, for a model whose format
                                    is not recognised.
                                  x-kubernetes-preserve-unknown-fields: true
                              type: object
                            evaluation:
                              description: 'For an evaluation set: settings that replace those of `spec.evaluation`.'
                              properties:
                                samplesPerPrompt:
                                  maximum: 4096
                                  minimum: 1
                                  type: integer
                                  description: Replaces `evaluation.samplesPerPrompt` for this set.
                                temperature:
                                  minimum: 0
                                  type: number
                                  description: Replaces `evaluation.temperature` for this set.
                                topP:
                                  exclusiveMinimum: true
                                  maximum: 1
                                  type: number
                                  description: Replaces `evaluation.topP` for this set. 1 turns it off.
                                  minimum: 0
                                topK:
                                  minimum: 0
                                  type: integer
                                  description: Replaces `evaluation.topK` for this set. 0 turns it off.
                                maxNewTokens:
                                  minimum: 1
                                  type: integer
                                  description: Replaces `evaluation.maxNewTokens` for this set.
                                maxEpisodeTokens:
                                  minimum: 2
                                  type: integer
                                  description: Replaces `evaluation.maxEpisodeTokens` for this set.
                                groupBy:
                                  maxLength: 128
                                  pattern: ^[^/=\x00-\x1f]*$
                                  type: string
                                  description: Replaces `evaluation.groupBy` for this set. An empty text turns it off.
                              type: object
                          type: object
                          x-kubernetes-validations:
                          - message: set path or rows, not both
                            rule: has(self.path) != has(self.rows)
                        promptTokens:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: The length of every synthetic prompt.
                        answerTokens:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: The length of every synthetic answer.
                      type: object
                      x-kubernetes-validations:
                      - message: set promptTokens and answerTokens together, and not with source
                        rule: has(self.promptTokens) == has(self.answerTokens) && !(has(self.promptTokens) && has(self.source))
                    maxItems: 32
                    type: array
                  algorithms:
                    default: []
                    description: Values of `algorithm`.
                    items:
                      description: 'The RL algorithm: how rewards become gradients.'
                      properties:
                        name:
                          default: grpo
                          description: A preset. The other fields override its parts. `sft` is supervised fine-tuning, on
                            the data's own replies.
                          enum:
                          - grpo
                          - dapo
                          - drgrpo
                          - gspo
                          - cispo
                          - rloo
                          - reinforce++
                          - ppo
                          - distill
                          - sft
                          type: string
                        advantage:
                          description: 'The advantage estimator: how much better than expected each sampled token turned out.'
                          properties:
                            type:
                              enum:
                              - grpo
                              - drgrpo
                              - rloo
                              - reinforce
                              - gae
                              type: string
                              description: '`grpo`: the reward less the group''s mean, over its standard deviation. `drgrpo`:
                                undivided. `rloo`: with a leave-one-out baseline. `reinforce`: the reward. `gae`: generalised
                                advantage estimation (GAE), with a critic.'
                            function:
                              maxLength: 256
                              type: string
                              description: '`module:function`, in place of `type`. It takes a group''s rewards and lengths
                                and returns their advantages.'
                            whiten:
                              type: boolean
                              description: 'Advantage whitening: scales the advantages of a step''s tokens to mean 0 and variance
                                1.'
                            discount:
                              exclusiveMinimum: true
                              maximum: 1
                              type: number
                              description: 'The discount factor, gamma: it multiplies a reward once for each sampled token
                                further back. 1 if left out.'
                              minimum: 0
                            gaeLambda:
                              maximum: 1
                              minimum: 0
                              type: number
                              description: 'GAE''s lambda: 0 gives one-step TD errors, which trust the critic, and 1 Monte
                                Carlo returns. 0.95 if left out.'
                          type: object
                        loss:
                          description: The policy loss, which is decoupled PPO. The clip, and so its fields, need several
                            updates in a step.
                          properties:
                            type:
                              enum:
                              - ppo
                              - gspo
                              - cispo
                              type: string
                              description: The surrogate. `ppo` clips each token's ratio and `gspo` each episode's. `cispo`
                                keeps clipped gradients.
                            function:
                              maxLength: 256
                              type: string
                              description: '`module:function`, in place of `type`. It takes a micro-batch''s sampled tokens
                                and returns a loss for each.'
                            clipLow:
                              maximum: 1
                              minimum: 0
                              type: number
                              description: 'PPO''s lower clip range, epsilon: the probability ratio is clipped below at 1
                                minus this.'
                            clipHigh:
                              minimum: 0
                              type: number
                              description: 'PPO''s upper clip range, DAPO''s clip-higher: the probability ratio is clipped
                                above at 1 plus this.'
                            dualClip:
                              exclusiveMinimum: true
                              type: number
                              description: 'Dual-clip PPO: where the advantage is negative, a ratio above this gives no gradient.'
                              minimum: 1
                            normalization:
                              enum:
                              - token
                              - episode
                              - group
                              - constant
                              type: string
                              description: 'Loss aggregation, or what counts equally: each `token`, each `episode` or each
                                `group`. `constant` divides the sum over tokens by the number of episodes times `rollout.maxNewTokens`.'
                            importanceCap:
                              minimum: 1
                              type: number
                              description: 'Truncated importance sampling (TIS): the cap on the weight that corrects an off-policy
                                token. If left out it is 2, or `tokenMask.high`.'
                            importanceLevel:
                              enum:
                              - token
                              - sequence
                              - none
                              type: string
                              description: Whether the importance weight is each `token`'s own, which is the default, their
                                product over the `sequence`, or `none`. The masks apply in any case.
                            tokenMask:
                              description: 'A token mask, as in IcePop: no policy loss where the importance weight, before
                                its cap, leaves a band.'
                              properties:
                                low:
                                  default: 0.5
                                  description: The least weight that is kept.
                                  exclusiveMaximum: true
                                  minimum: 0
                                  type: number
                                  maximum: 1
                                high:
                                  default: 5.0
                                  description: The greatest weight that is kept.
                                  exclusiveMinimum: true
                                  type: number
                                  minimum: 1
                              type: object
                            sequenceMask:
                              description: 'A sequence mask, or rejection sampling: no policy loss for an episode that the
                                engine sampled too differently.'
                              properties:
                                statistic:
                                  default: geometricMean
                                  description: What is made of its tokens' importance weights w. `k3` is the mean of w - 1
                                    - log w.
                                  enum:
                                  - geometricMean
                                  - product
                                  - k3
                                  type: string
                                low:
                                  default: 0.0
                                  description: The least value that is kept.
                                  exclusiveMaximum: true
                                  minimum: 0
                                  type: number
                                  maximum: 1
                                high:
                                  description: The greatest value that is kept, such as 1.001 for the geometric mean, or 0.01
                                    for `k3`.
                                  exclusiveMinimum: true
                                  type: number
                                  minimum: 0
                              required:
                              - high
                              type: object
                              x-kubernetes-validations:
                              - message: 'this would mask episodes with no mismatch: high must be over 1, or for k3, low must
                                  be 0'
                                rule: 'self.statistic == ''k3'' ? self.low == 0.0 : self.high > 1.0'
                            offPolicyMask:
                              exclusiveMinimum: true
                              type: number
                              description: 'Off-policy sequence masking: no policy loss at a negative advantage, in an episode
                                whose tokens the policy now finds less likely than the engine did, by more than this many
                                nats on average.'
                              minimum: 0
                            maskCutOff:
                              type: boolean
                              description: 'Overlong filtering: leaves episodes that were cut off out of the loss, but not
                                out of the baseline.'
                            entropyBonus:
                              minimum: 0
                              type: number
                              description: 'The entropy coefficient: this multiple of the policy''s entropy is subtracted
                                from the loss.'
                          type: object
                        kl:
                          description: 'The KL penalty: a cost for moving away from the reference model.'
                          properties:
                            coefficient:
                              minimum: 0
                              type: number
                              description: 'The KL coefficient, beta: the penalty''s weight. With 0, no reference model is
                                loaded.'
                            placement:
                              enum:
                              - loss
                              - reward
                              type: string
                              description: Whether the penalty is added to the `loss` or taken from each token's `reward`.
                            estimator:
                              enum:
                              - k1
                              - k2
                              - k3
                              type: string
                              description: The KL estimator, which needs only the sampled tokens. `k3` in the loss and `k1`
                                in the reward if left out.
                            target:
                              exclusiveMinimum: true
                              type: number
                              description: 'Adaptive KL control: moves the coefficient after each step, to hold the mean divergence
                                per token near this.'
                              minimum: 0
                          type: object
                        filter:
                          description: 'Dynamic sampling: replaces groups that teach nothing. `{}` drops those whose rewards
                            are all equal.'
                          properties:
                            reward:
                              type: string
                              description: The reward part to judge by. The whole reward if left out.
                            above:
                              type: number
                              description: Keeps instead the groups whose mean reward is above this.
                            below:
                              type: number
                              description: Keeps instead the groups whose mean reward is below this. With `above`, both must
                                hold.
                            retireAbove:
                              exclusiveMinimum: true
                              maximum: 1
                              type: number
                              description: 'Retires a prompt whose group reaches this accuracy: it is not handed out in later
                                epochs. By itself it drops no group.'
                              minimum: 0
                          type: object
                          x-kubernetes-validations:
                          - message: above must be less than below, or no group could pass
                            rule: '!has(self.above) || !has(self.below) || self.above < self.below'
                        lengthPenalty:
                          description: 'Overlong reward shaping: lowers the reward of an episode whose longest turn nears
                            `rollout.maxNewTokens`.'
                          properties:
                            bufferTokens:
                              minimum: 1
                              type: integer
                              description: 'The overlong buffer: the penalty grows linearly over this many last tokens. A
                                fifth of the limit if left out.'
                            factor:
                              minimum: 0
                              type: number
                              description: The penalty at the limit. If left out it is 1, or under `dapo` half of the range
                                of the step's rewards.
                          type: object
                      type: object
                    maxItems: 32
                    type: array
                  promptsPerStep:
                    default: []
                    description: 'Batch sizes: values of `training.promptsPerStep`.'
                    items:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    maxItems: 32
                    type: array
                  maxTokensPerMicrobatch:
                    default: []
                    description: 'Micro-batch sizes: values of `training.maxTokensPerMicrobatch`.'
                    items:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    maxItems: 32
                    type: array
                  layouts:
                    default: []
                    description: Each must use exactly the producers' or the consumers' ranks. Every factorisation of them
                      if left out.
                    items:
                      description: How a role's ranks are used. The four numbers multiply to the ranks.
                      properties:
                        data:
                          default: 1
                          description: 'Data parallelism (DP): copies of the model that take different groups. When generating,
                            these are engines.'
                          maximum: 262144
                          minimum: 1
                          type: integer
                        tensor:
                          default: 1
                          description: 'Tensor parallelism (TP): the ranks that share each layer.'
                          maximum: 64
                          minimum: 1
                          type: integer
                        pipeline:
                          default: 1
                          description: 'Pipeline parallelism (PP): the stages that the layers are divided into.'
                          maximum: 64
                          minimum: 1
                          type: integer
                        sequence:
                          default: 1
                          description: 'Ulysses sequence parallelism: the ranks that share each micro-batch''s tokens.'
                          maximum: 64
                          minimum: 1
                          type: integer
                      type: object
                    maxItems: 256
                    type: array
                  phases:
                    default: []
                    description: '`generate` on the producers; `inference` (a forward pass) and `train` (a step) on consumers.
                      All if left out.'
                    items:
                      enum:
                      - generate
                      - inference
                      - train
                      type: string
                    maxItems: 3
                    type: array
                  files:
                    description: JSON Lines files or URLs with one value of an axis on each line. Their values follow the
                      inline ones.
                    properties:
                      models:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: More of `models`.
                      datasets:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: More of `datasets`.
                      algorithms:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: More of `algorithms`.
                      promptsPerStep:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: More of `promptsPerStep`.
                      maxTokensPerMicrobatch:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: More of `maxTokensPerMicrobatch`.
                      layouts:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: More of `layouts`.
                      phases:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: More of `phases`.
                    type: object
                    default: {}
                  warmups:
                    default: 1
                    description: Runs of each setup before the timed ones.
                    maximum: 100
                    minimum: 0
                    type: integer
                  repeats:
                    default: 3
                    description: Timed runs of each setup.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  timeoutSeconds:
                    default: 1800
                    description: A setup has hung if loading its model, or one of its runs, takes this long.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  memoryLimit:
                    maxLength: 32
                    minimum: 0
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: 'What a rank or an engine may use, such as `70Gi`: of its accelerator''s memory, or of the
                      host''s where it has no accelerator. All that there is if left out.'
                  accelerators:
                    maximum: 262144
                    minimum: 2
                    type: integer
                    description: How many the recommendation divides between producers and consumers. As many as the two roles
                      have if left out. Without accelerators it counts pods, and the job's own numbers stay if it is left
                      out.
                type: object
                default:
                  models: []
                  datasets: []
                  algorithms: []
                  promptsPerStep: []
                  maxTokensPerMicrobatch: []
                  layouts: []
                  phases: []
                  files: {}
                  warmups: 1
                  repeats: 3
                  timeoutSeconds: 1800.0
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: a job needs data.train and rewards, or an environment, or a program. sft and a teacher need no rewards
              rule: has(self.agent.environment) || has(self.agent.program) || size(self.data.train) > 0 && (size(self.rewards)
                > 0 || has(self.teacher) || self.algorithm.name == 'sft' || self.data.train.all(s, has(s.agent) && (has(s.agent.environment)
                || has(s.agent.program))))
            - message: rollout.samplesPerPrompt must be at least 2, but for sft, a teacher or an advantage that compares no
                group
              rule: self.rollout.samplesPerPrompt > 1 || has(self.teacher) || has(self.algorithm.advantage) || self.algorithm.name
                in ['sft', 'ppo', 'reinforce++']
            - message: with producers.colocate, rollout.maxStaleness must be 0 and producers.parallelism.tensor must divide
                consumers.gpus
              rule: '!self.producers.colocate || (!has(self.rollout.maxStaleness) || self.rollout.maxStaleness == 0) && (self.consumers.gpus
                > 0 ? self.consumers.gpus : 1) % self.producers.parallelism.tensor == 0'
            - message: 'rollout.whenStale: mask needs a rollout.maxStaleness of at least 1, and so producers that are not
                colocated'
              rule: '!has(self.rollout.whenStale) || self.rollout.whenStale == ''wait'' || !self.producers.colocate && (!has(self.rollout.maxStaleness)
                || self.rollout.maxStaleness > 0)'
            - message: producers.autoscale cannot be used with scheduling.queue, which admits a job at one size
              rule: '!(has(self.producers.autoscale) && has(self.scheduling.queue))'
          status:
            description: What has become of the sweep.
            properties:
              phase:
                description: Where the job is in its life. A job is `Suspended`, `Complete` or `Failed` only once its pods
                  are gone.
                enum:
                - Pending
                - Checking
                - Queued
                - Starting
                - Running
                - Recovering
                - Stopping
                - Restarting
                - Suspended
                - Complete
                - Failed
                type: string
              conditions:
                description: '`Progressing` always says what the job is doing or waiting for.'
                items:
                  description: A standard Kubernetes condition.
                  properties:
                    type:
                      description: '`Progressing`, `Suspended`, `Complete` or `Failed`.'
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause and the remedy.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation of the job that this describes.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                type: integer
                description: The generation of the job that this describes.
              step:
                type: integer
                description: Setups that have a result.
              totalSteps:
                type: integer
                description: Setups in the whole sweep.
              remainingSeconds:
                type: integer
                description: An estimate of the time left.
              lastCheckpoint:
                type: integer
                description: Setups whose result is saved.
              producers:
                description: Producer pods that are ready.
                type: integer
              selector:
                type: string
                description: The label selector of the producer pods.
              restarts:
                description: Attempts begun after a crash or a preemption.
                type: integer
              recoveries:
                description: Times that lost trainers were replaced within an attempt.
                type: integer
              failures:
                description: Attempts and recoveries that count against `backoffLimit`.
                type: integer
              startTime:
                format: date-time
                type: string
                description: When the first attempt began.
              completionTime:
                format: date-time
                type: string
                description: When the job completed or failed.
              activeSeconds:
                description: Time counted against `activeDeadlineSeconds`, up to `activeSince`.
                type: integer
              activeSince:
                format: date-time
                type: string
                description: Since when time has counted against `activeDeadlineSeconds`. Absent while it does not.
              usage:
                description: What the job has held, and how much of it went into steps that were kept.
                properties:
                  acceleratorSeconds:
                    description: The seconds for which each accelerator was in one of the job's pods on a node, summed over
                      all attempts.
                    type: integer
                  keptPercent:
                    type: number
                    description: The share of that in steps which were not rolled back or lost. For a job with no accelerators,
                      the share of the time for which it had workers. Absent until a driver has reported the time of its steps.
                  updateTime:
                    description: Up to when the figures count. While the job holds anything, that is at most a minute ago.
                    format: date-time
                    type: string
                  pools:
                    description: The accelerators, by node pool and queue.
                    items:
                      description: The accelerators of one node pool, under one queue.
                      properties:
                        holding:
                          description: How many were held at `updateTime`.
                          type: integer
                        held:
                          description: The seconds for which each has been held, summed.
                          type: number
                        timed:
                          description: The part of `held` under drivers that report their steps' time. A 0.1.0 driver does
                            not.
                          type: number
                        saved:
                          description: The part of `timed` in steps that a checkpoint or the final model holds.
                          type: number
                        unsaved:
                          description: The part of `timed` in later steps, which a rollback or a lost driver would undo.
                          type: number
                        sinceStep:
                          description: The part of `held` since the latest step ended.
                          type: number
                        pool:
                          description: The node pool, or `any`.
                          type: string
                        queue:
                          description: The LocalQueue, if any.
                          type: string
                      required:
                      - pool
                      type: object
                    type: array
                  clock:
                    description: The time for which any worker had a node.
                    properties:
                      holding:
                        description: How many were held at `updateTime`.
                        type: integer
                      held:
                        description: The seconds for which each has been held, summed.
                        type: number
                      timed:
                        description: The part of `held` under drivers that report their steps' time. A 0.1.0 driver does not.
                        type: number
                      saved:
                        description: The part of `timed` in steps that a checkpoint or the final model holds.
                        type: number
                      unsaved:
                        description: The part of `timed` in later steps, which a rollback or a lost driver would undo.
                        type: number
                      sinceStep:
                        description: The part of `held` since the latest step ended.
                        type: number
                    type: object
                  meter:
                    description: The operator's own memory.
                    properties:
                      attempt:
                        description: Its number.
                        type: integer
                      queue:
                        description: Its LocalQueue, if any.
                        type: string
                      stepSeconds:
                        type: number
                        description: The time of its steps. Absent until its driver has reported one.
                      savedStepSeconds:
                        description: The part of that which is saved.
                        type: number
                    type: object
                required:
                - updateTime
                type: object
              attempt:
                description: 'The latest attempt. Rely on `number` and `autoscaledProducers` only: the rest is the operator''s
                  own memory.'
                properties:
                  number:
                    description: It starts at 1, and ends the names of the driver Job and of a RayCluster that is made for
                      it.
                    type: integer
                  inherited:
                    type: integer
                    description: If it took the RayCluster over from the last attempt, the attempt that labels the Ray pods.
                  specDigest:
                    description: Identifies the spec that it runs, less the fields that may change at any time.
                    type: string
                  startTime:
                    format: date-time
                    type: string
                    description: When it began.
                  firstCheckpoint:
                    type: integer
                    description: '`lastCheckpoint` when it began, or when its latest recovery did.'
                  fruitless:
                    description: How many attempts in a row before it were lost or crashed without committing a checkpoint.
                    type: integer
                  checked:
                    description: The preflight has passed.
                    type: boolean
                  needs:
                    additionalProperties:
                      description: What the preflight estimates that one pod of a role needs, in MiB.
                      properties:
                        memory:
                          description: Host memory at its peak, with the least that the object store must hold.
                          maximum: 2147483647
                          minimum: 0
                          type: integer
                        store:
                          description: The least that Ray's object store must hold.
                          maximum: 2147483647
                          minimum: 0
                          type: integer
                        disk:
                          description: The models that it downloads, which go to its node's disk unless the job has a cache.
                          maximum: 2147483647
                          minimum: 0
                          type: integer
                      type: object
                    type: object
                    description: By role, what a pod needs by the preflight's estimate. Absent until a preflight has passed
                      this spec.
                  admitted:
                    description: The Ray cluster has been allowed to start.
                    type: boolean
                  training:
                    description: The driver has begun to train.
                    type: boolean
                  generating:
                    description: An engine has come up.
                    type: boolean
                  pods:
                    additionalProperties:
                      type: string
                    description: For each role but the producers, a digest of the pods that came up.
                    type: object
                  recoversInPlace:
                    description: The driver outlives a lost trainer.
                    type: boolean
                  recovery:
                    description: A replacement of the trainers within an attempt.
                    properties:
                      number:
                        description: It starts at 1 in each attempt.
                        type: integer
                      fromStep:
                        description: The last step that had been trained.
                        type: integer
                      reason:
                        description: The cause, in one word.
                        type: string
                      message:
                        description: The cause and the remedy.
                        type: string
                      atFault:
                        description: The job itself was the cause.
                        type: boolean
                      fruitless:
                        description: No checkpoint had been committed since the last loss.
                        type: boolean
                      evidence:
                        enum:
                        - Driver
                        - Exit
                        - Removal
                        - Limit
                        type: string
                        description: What the cause rests on. A later one in this list replaces an earlier.
                      since:
                        format: date-time
                        type: string
                        description: What happened to a pod before this time belongs to an earlier recovery.
                      endTime:
                        format: date-time
                        type: string
                        description: When training went on, or the next recovery began.
                    required:
                    - number
                    - fruitless
                    type: object
                  lastFailure:
                    type: string
                    description: The cause of its latest recovery that counted against `backoffLimit`.
                  partlyScheduledSince:
                    format: date-time
                    type: string
                    description: Since when it has held nodes, without a queue, while a pod that it needs has none.
                  autoscaledProducers:
                    type: integer
                    description: How many producer pods `producers.autoscale` has chosen. The next attempt starts with as
                      many, unless the job was suspended.
                  warned:
                    description: The codes of the warnings that have had their Event.
                    items:
                      type: string
                    type: array
                  workingSince:
                    format: date-time
                    type: string
                    description: Since when progress is expected. Absent while it is queued or has no producers.
                  ending:
                    description: Why an attempt ended.
                    properties:
                      verdict:
                        description: What follows. `Retry` follows a crash, `Resume` a preemption and `Pause` the user's own
                          request.
                        enum:
                        - Complete
                        - Fail
                        - Retry
                        - Resume
                        - Pause
                        type: string
                      reason:
                        description: The cause, in one word.
                        type: string
                      message:
                        description: The cause and the remedy.
                        type: string
                      time:
                        description: When the operator noticed.
                        format: date-time
                        type: string
                    required:
                    - verdict
                    - reason
                    - message
                    - time
                    type: object
                  releaseTime:
                    format: date-time
                    type: string
                    description: When its last pod was gone, but for those that the next attempt takes over.
                required:
                - number
                - specDigest
                type: object
              recommendation:
                description: The fastest way to run the job. If a complete sweep has none, the driver's log says why.
                properties:
                  producers:
                    description: The producers' size and layout.
                    properties:
                      replicas:
                        description: Pods.
                        type: integer
                      gpus:
                        description: Accelerators in each pod.
                        type: integer
                      layout:
                        description: How the ranks are used. All but `data` go in the role's `parallelism`.
                        properties:
                          data:
                            description: 'Data parallelism (DP): copies of the model that take different groups. When generating,
                              these are engines.'
                            maximum: 262144
                            minimum: 1
                            type: integer
                          tensor:
                            description: 'Tensor parallelism (TP): the ranks that share each layer.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          pipeline:
                            description: 'Pipeline parallelism (PP): the stages that the layers are divided into.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          sequence:
                            description: 'Ulysses sequence parallelism: the ranks that share each micro-batch''s tokens.'
                            maximum: 64
                            minimum: 1
                            type: integer
                        type: object
                      seconds:
                        description: The role's predicted time for one step.
                        type: number
                    required:
                    - replicas
                    - gpus
                    - layout
                    - seconds
                    type: object
                  consumers:
                    description: The consumers' size and layout.
                    properties:
                      replicas:
                        description: Pods.
                        type: integer
                      gpus:
                        description: Accelerators in each pod.
                        type: integer
                      layout:
                        description: How the ranks are used. All but `data` go in the role's `parallelism`.
                        properties:
                          data:
                            description: 'Data parallelism (DP): copies of the model that take different groups. When generating,
                              these are engines.'
                            maximum: 262144
                            minimum: 1
                            type: integer
                          tensor:
                            description: 'Tensor parallelism (TP): the ranks that share each layer.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          pipeline:
                            description: 'Pipeline parallelism (PP): the stages that the layers are divided into.'
                            maximum: 64
                            minimum: 1
                            type: integer
                          sequence:
                            description: 'Ulysses sequence parallelism: the ranks that share each micro-batch''s tokens.'
                            maximum: 64
                            minimum: 1
                            type: integer
                        type: object
                      seconds:
                        description: The role's predicted time for one step.
                        type: number
                    required:
                    - replicas
                    - gpus
                    - layout
                    - seconds
                    type: object
                  maxTokensPerMicrobatch:
                    description: The micro-batch size.
                    type: integer
                  stepSeconds:
                    description: The predicted time of a step.
                    type: number
                  overlapped:
                    description: Whether generation and training run at the same time, as they do unless `rollout.maxStaleness`
                      is 0.
                    type: boolean
                  extrapolated:
                    description: Whether a role has another number of ranks than it was measured with.
                    type: boolean
                  manifestPath:
                    type: string
                    description: An RLJob with these settings, as the pods see it.
                required:
                - producers
                - consumers
                - maxTokensPerMicrobatch
                - stepSeconds
                - overlapped
                - extrapolated
                type: object
            type: object
