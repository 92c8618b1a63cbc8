# A Prometheus rule file. The chart makes a PrometheusRule of it, and docs/runbook.md has a section for each alert.
#
# A step takes anything from a second to an hour, so trends in learning are judged by the driver, which counts in steps.
# Their alerts read `rljob_warning`, and so agree with the driver's log and with `kubectl describe`.
groups:
  - name: rljob
    rules:
      # A first step or an evaluation may take long, so a job whose groups still arrive is given three hours.
      - alert: RLJobStalled
        expr: |
          time() - max by (namespace, rljob) (rljob_step_timestamp_seconds) > 30 * 60
          and on (namespace, rljob) min_over_time(rljob_stage{stage="Training"}[30m]) == 1
          unless on (namespace, rljob) max_over_time(rljob_job_phase{phase="Recovering"}[30m])
          unless time() - max by (namespace, rljob) (rljob_step_timestamp_seconds)
            < 4 * max by (namespace, rljob) (last_over_time(rljob_time_step_seconds[1d]))
          unless (
            time() - max by (namespace, rljob) (rljob_progress_timestamp_seconds) < 30 * 60
            and time() - max by (namespace, rljob) (rljob_step_timestamp_seconds) < 3 * 3600
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has finished no step for {{ $value | humanizeDuration }}."
          description: >-
            `kubectl describe rljob -n {{ $labels.namespace }} {{ $labels.rljob }}` says what it waits for. If it has no
            producers, make room for them. If all its groups are filtered, use other prompts. If it hangs, suspend and
            resume it, and it goes on from its last checkpoint.

      - alert: RLJobRewardCollapsed
        expr: max by (namespace, rljob) (rljob_warning{check="reward_collapse"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The reward of {{ $labels.namespace }}/{{ $labels.rljob }} has fallen far below its best.
          description: >-
            Suspend the job before its good checkpoints are pruned, and read its worst episodes with `rljob report`.
            Then fork an earlier checkpoint with checkpoint.resumeFrom and a lower training.learningRate.

      - alert: RLJobEntropyCollapsed
        expr: max by (namespace, rljob) (rljob_warning{check="entropy_collapse"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The model of {{ $labels.namespace }}/{{ $labels.rljob }} has stopped exploring.
          description: >-
            If its reward is high, it has learnt the task: end the job or use harder prompts. If not, lower
            training.learningRate or raise algorithm.loss.entropyBonus.

      - alert: RLJobLogprobGapGrowing
        expr: max by (namespace, rljob) (rljob_warning{check="logprob_gap"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The engine and the trainer of {{ $labels.namespace }}/{{ $labels.rljob }} disagree on log-probabilities.
          description: >-
            Its gradients are drifting off the policy, which often ends in a collapse. Lower rollout.maxStaleness or
            training.learningRate, and take any quantisation out of rollout.engineArgs.

      # The tries show a failure that is so complete that no step ends.
      - alert: RLJobRewardsFailing
        expr: |
          max by (namespace, rljob) (rljob_warning{check="failing_rewards"}) == 1
          or sum by (namespace, rljob) (increase(rljob_tries_total{outcome="failed"}[15m]))
            > 5 + 0.25 * sum by (namespace, rljob) (increase(rljob_tries_total[15m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} is losing groups to errors in its rewards or its other code."
          description: >-
            `kubectl logs -n {{ $labels.namespace }} -l rljob.dev/job={{ $labels.rljob }},rljob.dev/role=driver
            --tail=100` has the errors. Fix the reward or the service that it calls, or raise its timeoutSeconds.

      # Colocated consumers generate while they wait, and their job's producers have no accelerators of their own.
      - alert: RLJobAcceleratorsIdle
        expr: |
          sum by (namespace, rljob, role) (increase(rljob_idle_seconds_total[1h]))
            / on (namespace, rljob) group_left sum by (namespace, rljob) (increase(rljob_step_duration_seconds_sum[1h]))
            > 0.7
          and on (namespace, rljob, role) rljob_accelerators > 0
          and on (namespace, rljob) rljob_accelerators{role="producer"} > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: >-
            The {{ $labels.role }}s of {{ $labels.namespace }}/{{ $labels.rljob }} are idle for
            {{ $value | humanizePercentage }} of the time.
          description: >-
            `kubectl describe rljob -n {{ $labels.namespace }} {{ $labels.rljob }}` names the bottleneck. Move
            accelerators from the {{ $labels.role }}s to the other side, or set producers.autoscale. `rljob profile`
            measures the best split.

      # A checkpoint is due at the end of the first step after the interval, and then takes a while to write.
      - alert: RLJobCheckpointOverdue
        expr: |
          time() - max by (namespace, rljob) (rljob_checkpoint_timestamp_seconds)
            > 15 * 60 + 2 * max by (namespace, rljob) (rljob_checkpoint_interval_seconds + rljob_time_step_seconds)
          and on (namespace, rljob) min_over_time(rljob_stage{stage="Training"}[15m]) == 1
          unless on (namespace, rljob) max_over_time(rljob_job_phase{phase="Recovering"}[15m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has saved no checkpoint for {{ $value | humanizeDuration }}."
          description: >-
            A crash or a preemption would lose all that training. The driver's log says why saving fails. Make room in
            the job's storage or restore access to it, and the next checkpoint follows by itself.

      # Every attempt starts the driver's clocks anew, and preemptions do not count against backoffLimit.
      - alert: RLJobRestartsInVain
        expr: |
          max by (namespace, rljob) (rljob_job_restarts)
            - min by (namespace, rljob) (min_over_time(rljob_job_restarts[2h]))
            + max by (namespace, rljob) (rljob_job_recoveries)
            - min by (namespace, rljob) (min_over_time(rljob_job_recoveries[2h])) >= 3
          unless max by (namespace, rljob) (max_over_time(rljob_checkpoint_step[2h]))
            > min by (namespace, rljob) (min_over_time(rljob_checkpoint_step[2h]))
          unless on (namespace, rljob) rljob_job_phase{phase=~"Suspended|Complete|Failed"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has restarted or recovered {{ $value }} times in two hours and got no further."
          description: >-
            `kubectl describe {{ if match "[.]profile$" $labels.rljob }}rlprofile{{ else }}rljob{{ end }} -n
            {{ $labels.namespace }} {{ reReplaceAll "[.]profile$" "" $labels.rljob }}` gives the causes. If they are
            preemptions, set a lower checkpoint.everySeconds, or move the driver and the consumers off spot nodes.

      - alert: RLJobHoldsAcceleratorsWithoutTraining
        expr: |
          sum by (namespace, rljob) (rljob_job_accelerators) > 0
          unless on (namespace, rljob) rljob_job_phase{phase=~"Running|Recovering"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} holds {{ $value }} accelerators and is not training."
          description: >-
            `kubectl describe {{ if match "[.]profile$" $labels.rljob }}rlprofile{{ else }}rljob{{ end }} -n
            {{ $labels.namespace }} {{ reReplaceAll "[.]profile$" "" $labels.rljob }}` says what it waits for. If only
            some of its pods fit, set scheduling.queue, so that they start together or not at all.

      - alert: RLJobNotScraped
        expr: max by (namespace, rljob) (up{rljob!=""}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot reach the driver of {{ $labels.namespace }}/{{ $labels.rljob }}, so its alerts are blind.
          description: >-
            If the driver's pod runs, the job's NetworkPolicy is keeping Prometheus out. In the chart's values, set
            monitoring.prometheusNamespace, or add your scraper to networkPolicy.statusReaders. That serves later jobs:
            for this one, edit its NetworkPolicy.

      # These look back a little, so that a change of leader does not start their time anew.
      - alert: RLJobFailed
        expr: max by (namespace, rljob, reason) (max_over_time(rljob_job_phase{phase="Failed"}[2m]))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has failed: {{ $labels.reason }}."
          description: >-
            `kubectl describe {{ if match "[.]profile$" $labels.rljob }}rlprofile{{ else }}rljob{{ end }} -n
            {{ $labels.namespace }} {{ reReplaceAll "[.]profile$" "" $labels.rljob }}` gives the cause and the
            remedy. Its checkpoints are still in its run folder. The alert ends when the job goes on or is deleted.

      # A job that lets go of half a cluster and tries again passes through several phases, and never trains.
      - alert: RLJobNotStarting
        expr: |
          max by (namespace, rljob) (max_over_time(rljob_job_phase{phase=~"Pending|Checking|Starting|Stopping|Restarting"}[2m]))
          unless on (namespace, rljob) max_over_time(rljob_job_phase{phase=~"Running|Recovering|Queued"}[2m])
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has been trying to start for a long time."
          description: >-
            `kubectl describe {{ if match "[.]profile$" $labels.rljob }}rlprofile{{ else }}rljob{{ end }} -n
            {{ $labels.namespace }} {{ reReplaceAll "[.]profile$" "" $labels.rljob }}` says what it waits for,
            such as a claim, an image, a download or room for its pods, and what to do about it.

      - alert: RLJobQueuedLong
        expr: max by (namespace, rljob) (max_over_time(rljob_job_phase{phase="Queued"}[2m]))
        for: 12h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has waited in its queue for a long time."
          description: >-
            `kubectl describe {{ if match "[.]profile$" $labels.rljob }}rlprofile{{ else }}rljob{{ end }} -n
            {{ $labels.namespace }} {{ reReplaceAll "[.]profile$" "" $labels.rljob }}` has Kueue's answer. A job
            that asks for more than the queue's whole quota is never admitted: make it smaller, or raise the quota.

      - alert: RLJobRecoveryStuck
        expr: max by (namespace, rljob) (max_over_time(rljob_job_phase{phase="Recovering"}[2m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} is still replacing its trainers, while its other pods are idle."
          description: >-
            `kubectl describe {{ if match "[.]profile$" $labels.rljob }}rlprofile{{ else }}rljob{{ end }} -n
            {{ $labels.namespace }} {{ reReplaceAll "[.]profile$" "" $labels.rljob }}` says what it waits for.
            If the new pod has no node, bring one back, or suspend the job to free the rest of its accelerators.

      - alert: RLJobOperatorDown
        expr: absent(rljob_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No rljob operator is leading, or Prometheus cannot reach it.
          description: >-
            Running jobs train on, but none starts, restarts or gives its accelerators back. Look at
            `kubectl get pods -A -l app.kubernetes.io/name=rljob-operator`, and at those pods' logs.

      # A job whose pass fails is tried again every 30 seconds.
      - alert: RLJobOperatorErrors
        expr: sum by (namespace) (increase(rljob_operator_reconcile_errors_total[5m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The rljob operator in {{ $labels.namespace }} keeps failing to act on a job.
          description: >-
            `kubectl logs -n {{ $labels.namespace }} -l app.kubernetes.io/name=rljob-operator --tail=100` names the job
            and the error. A refusal by a quota or an admission policy is in that job's status too.
