# Every replica reports every cluster, so each rule takes one value for them all. An alert then
# fires once, and a change of leader neither ends it nor restarts its `for`.
groups:
  - name: lockstep-service
    rules:
      - alert: LockstepDown
        expr: absent(lockstep_leader)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Lockstep replica can be scraped
          description: If none runs, DaemonSets that are split or changing get no new pods.

      - alert: LockstepNoLeader
        expr: max by (job, cluster) (lockstep_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica leads {{ $labels.cluster }}
          description: Nothing is granted or rolled out. The replicas' logs say why.

      - alert: LockstepDatabaseDown
        expr: max by (job, cluster) (lockstep_database_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica reaches PostgreSQL for {{ $labels.cluster }}
          description: Pods still get their revisions. Nothing is granted or rolled out.

      - alert: LockstepWebhookDown
        expr: max by (job, cluster) (lockstep_webhook_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The API server of {{ $labels.cluster }} has not been seen to call the webhook
          description: Check --webhook-url, and the way from the API server to it.

      # Lockstep can't see a call that never arrives. This needs the API server's own metrics.
      - alert: LockstepWebhookCallsFailing
        expr: >-
          sum by (cluster) (rate(apiserver_admission_webhook_rejection_count{
            name=~".+[.]lockstep[.]dev", error_type="calling_webhook_error"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The API server's calls to Lockstep's webhook are failing
          description: DaemonSets that are split or changing get no new pods.

      - alert: LockstepHindered
        expr: >-
          max by (job, cluster, reason) (lockstep_hindered{
            reason!~"DatabaseUnavailable|WebhookPending|Frozen"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Lockstep reports {{ $labels.reason }} for {{ $labels.cluster }}
          description: "`lockstep get clusters` says more."

      - alert: LockstepNotificationsFailing
        expr: >-
          sum by (job, destination) (increase(lockstep_notifications_total{outcome!="sent"}[15m])) > 0
          unless
          sum by (job, destination) (increase(lockstep_notifications_total{outcome="sent"}[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Notifications to {{ $labels.destination }} are failing
          description: They are retried for a day. The replicas' logs have the cause.

  - name: lockstep-fleet
    rules:
      # A held claim is its holder's business, for as long as that renews it.
      - alert: LockstepClaimStuck
        expr: >-
          max by (job, cluster, state) (lockstep_claim_age_seconds{state=~"Draining|Settling"}) > 3600
          or
          max by (job, cluster, state) (lockstep_claim_age_seconds{state="Held"}) > 86400
        labels: {severity: warning}
        annotations:
          summary: A claim in {{ $labels.cluster }} has been {{ $labels.state }} for too long
          description: >-
            It keeps its slot of the budget.
            `lockstep --cluster {{ $labels.cluster }} get claims` says what it waits for.

      - alert: LockstepRolloutFailed
        expr: max by (job, cluster, rollout) (lockstep_rollout_state{state="Failed"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A failure has stopped {{ $labels.rollout }} in {{ $labels.cluster }}
          description: "`lockstep --cluster {{ $labels.cluster }} describe rollout {{ $labels.rollout }}` says what failed."

      - alert: LockstepRolloutPaused
        expr: max by (job, cluster, rollout) (lockstep_rollout_state{state="Paused"}) == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rollout }} in {{ $labels.cluster }} is still paused"
          description: "`lockstep --cluster {{ $labels.cluster }} resume {{ $labels.rollout }}` lets it go on."

      - alert: LockstepApprovalWaiting
        expr: max by (job, cluster, rollout, phase) (lockstep_rollout_phase{state="NeedsApproval"})
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.rollout }} in {{ $labels.cluster }} waits for approval"
          description: "`lockstep --cluster {{ $labels.cluster }} approve {{ $labels.rollout }} --phase {{ $labels.phase }}` gives one."

      - alert: LockstepNodesUnplanned
        expr: max by (job, cluster) (lockstep_nodes{state="Unplanned"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No rule matches {{ $value }} of the nodes of {{ $labels.cluster }}
          description: They get no new daemon pod. Add a rule to the plan.

      - alert: LockstepNodesGated
        expr: max by (job, cluster) (lockstep_nodes{state="Gated"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A daemon is gated on {{ $value }} of the nodes of {{ $labels.cluster }}
          description: "`lockstep --cluster {{ $labels.cluster }} why NODE` says why."
