# Alert rules for Prometheus. They expect the scrape job to be named "inline".
groups:
  - name: inline
    rules:
      - alert: InlineDown
        expr: up{job="inline"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Inline does not answer
          description: Nothing is being judged, or its metrics are out of reach. See `journalctl -u inline`.

      - alert: InlineWorkerDown
        expr: inline_worker_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A worker cannot be started
          description: Its share of the traffic is not judged. The log says why.

      - alert: InlineWorkersRestarting
        expr: sum without (cause) (increase(inline_worker_restarts_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: A worker keeps crashing or hanging
          description: Each new worker starts with empty tables. The log says why.

      - alert: InlinePacketsUnjudged
        expr: rate(inline_unjudged_packets_total[2m]) > 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Packets are not being judged
          description: Traffic is faster than the worker. Raise gateway.workers, or filter upstream.

      - alert: InlineQueueFilling
        expr: inline_queue_depth_packets / inline_queue_capacity_packets > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A queue is more than half full
          description: Packets are delayed, and will soon go unjudged.

      - alert: InlineJudgingFaults
        expr: increase(inline_verdicts_total{reason="internal_error"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A fault in Inline let packets pass
          description: Please report the line that it logged.

      - alert: InlineChainsDamaged
        expr: inline_firewall_intact == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The chains cannot be put back
          description: Run `inline doctor`.

      - alert: InlineChainsOftenRepaired
        expr: increase(inline_firewall_repairs_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Another program keeps changing the chains
          description: Traffic is unprotected for a moment each time. Run `inline doctor`.

      - alert: InlineReloadFailed
        expr: inline_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The rules file is not the one in force
          description: The last reload failed or was undone. See `inline status` before the next restart.

      - alert: InlineDecisionStoreFailing
        expr: inline_decision_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Decisions cannot be saved
          description: They are in force, but a restart would lose them. Check the disk under state_dir.

      - alert: InlineBlocksNotApplied
        expr: increase(inline_decision_failures_total{part="kernel"}[5m]) > 0
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: Decisions do not reach the kernel
          description: The ipsets cannot be written. Run `inline doctor`.

      - alert: InlineWebGateDown
        expr: inline_web_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The web gate is not serving
          description: nginx gets no decisions. The log says why.

      - alert: InlineAccessLogUnreadable
        expr: inline_web_log_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The access log cannot be read
          description: No log rule can fire. Check http.access_log.

      - alert: InlineKafkaDown
        expr: inline_kafka_up == 0 unless ignoring (topic) inline_kafka_topic_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No Kafka broker answers
          description: This gateway keeps its own decisions, but shares none.

      - alert: InlineKafkaTopicUnusable
        expr: inline_kafka_topic_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The Kafka topic {{ $labels.topic }} is missing or forbidden
          description: "`inline status` says which. Check the topic's name and the broker's ACLs."

      - alert: InlineFeedFailing
        expr: inline_feed_up == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The feed {{ $labels.feed }} is not being refreshed
          description: Its old list stays in force for now. `inline status` says why.

      - alert: InlineFault
        expr: max_over_time(inline_faults[2m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Inline is not fully protecting
          description: The fault is {{ $labels.kind }}. See `inline status` and the log.

      - alert: InlineConntrackFilling
        expr: inline_conntrack_entries / inline_conntrack_capacity > 0.8
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The conntrack table is nearly full
          description: Once it is full, new flows are dropped. Raise nf_conntrack_max.

      - alert: InlineNotificationsLost
        expr: increase(inline_notifications_total{result=~"failed|overflowed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A receiver did not get an event
          description: See `inline status`, and try `inline notify test`.

      - alert: InlineAttackStoreFailing
        expr: inline_attack_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Attacks are not being recorded
          description: A restart would lose them. Check the disk under state_dir.

      # The counter shows an attack that began and ended between two scrapes.
      - alert: InlineUnderAttack
        expr: inline_attacks > 0 or increase(inline_attacks_total[5m]) > 0
        labels: {severity: info}
        annotations:
          summary: An attack is under way, or has just ended
          description: See `inline top` and `inline attacks --since 1h`.
