# promtool test rules alerts.test.yml
# Each series is healthy, or has a passing blip, for ten minutes, and is then at fault for ten.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="inline"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: InlineDown, eval_time: 1m}
      - {alertname: InlineDown, eval_time: 9m}
      - alertname: InlineDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: inline}
            exp_annotations:
              summary: Inline does not answer
              description: Nothing is being judged, or its metrics are out of reach. See `journalctl -u inline`.

  - interval: 1m
    input_series:
      - {series: 'inline_worker_up{worker="dns-0"}', values: 1 0 1x8 0x10}
    alert_rule_test:
      - {alertname: InlineWorkerDown, eval_time: 1m}
      - {alertname: InlineWorkerDown, eval_time: 9m}
      - alertname: InlineWorkerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, worker: dns-0}
            exp_annotations:
              summary: A worker cannot be started
              description: Its share of the traffic is not judged. The log says why.

  - interval: 1m
    input_series:
      - {series: 'inline_worker_restarts_total{worker="dns-0",cause="hung"}', values: 0 1x9 2+1x10}
    alert_rule_test:
      - {alertname: InlineWorkersRestarting, eval_time: 1m}
      - {alertname: InlineWorkersRestarting, eval_time: 9m}
      - alertname: InlineWorkersRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, worker: dns-0}
            exp_annotations:
              summary: A worker keeps crashing or hanging
              description: Each new worker starts with empty tables. The log says why.

  - interval: 1m
    input_series:
      - {series: 'inline_unjudged_packets_total{worker="dns-0",fate="passed"}', values: 0 500x9 500+6000x10}
    alert_rule_test:
      - {alertname: InlinePacketsUnjudged, eval_time: 1m}
      - {alertname: InlinePacketsUnjudged, eval_time: 9m}
      - alertname: InlinePacketsUnjudged
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, worker: dns-0, fate: passed}
            exp_annotations:
              summary: Packets are not being judged
              description: Traffic is faster than the worker. Raise gateway.workers, or filter upstream.

  - interval: 1m
    input_series:
      - {series: 'inline_queue_depth_packets{worker="dns-0"}', values: 8000 10x9 5000x10}
      - {series: 'inline_queue_capacity_packets{worker="dns-0"}', values: 8192x21}
    alert_rule_test:
      - {alertname: InlineQueueFilling, eval_time: 1m}
      - {alertname: InlineQueueFilling, eval_time: 9m}
      - alertname: InlineQueueFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, worker: dns-0}
            exp_annotations:
              summary: A queue is more than half full
              description: Packets are delayed, and will soon go unjudged.

  - interval: 1m
    input_series:
      - {series: 'inline_verdicts_total{verdict="accept",reason="internal_error"}', values: 0x14 1x6}
    alert_rule_test:
      - {alertname: InlineJudgingFaults, eval_time: 1m}
      - {alertname: InlineJudgingFaults, eval_time: 9m}
      - alertname: InlineJudgingFaults
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, verdict: accept, reason: internal_error}
            exp_annotations:
              summary: A fault in Inline let packets pass
              description: Please report the line that it logged.

  - interval: 1m
    input_series:
      - {series: 'inline_firewall_intact', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: InlineChainsDamaged, eval_time: 1m}
      - {alertname: InlineChainsDamaged, eval_time: 9m}
      - alertname: InlineChainsDamaged
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The chains cannot be put back
              description: Run `inline doctor`.

  - interval: 1m
    input_series:
      - {series: 'inline_firewall_repairs_total', values: 0 1x9 2+1x10}
    alert_rule_test:
      - {alertname: InlineChainsOftenRepaired, eval_time: 1m}
      - {alertname: InlineChainsOftenRepaired, eval_time: 9m}
      - alertname: InlineChainsOftenRepaired
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Another program keeps changing the chains
              description: Traffic is unprotected for a moment each time. Run `inline doctor`.

  - interval: 1m
    input_series:
      - {series: 'inline_last_reload_successful', values: 0 0 1x8 0x10}
    alert_rule_test:
      - {alertname: InlineReloadFailed, eval_time: 1m}
      - {alertname: InlineReloadFailed, eval_time: 9m}
      - alertname: InlineReloadFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The rules file is not the one in force
              description: The last reload failed or was undone. See `inline status` before the next restart.

  - interval: 1m
    input_series:
      - {series: 'inline_decision_store_up', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: InlineDecisionStoreFailing, eval_time: 1m}
      - {alertname: InlineDecisionStoreFailing, eval_time: 9m}
      - alertname: InlineDecisionStoreFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Decisions cannot be saved
              description: They are in force, but a restart would lose them. Check the disk under state_dir.

  - interval: 1m
    input_series:
      - {series: 'inline_decision_failures_total{part="kernel"}', values: 0 1x9 2+5x10}
    alert_rule_test:
      - {alertname: InlineBlocksNotApplied, eval_time: 1m}
      - {alertname: InlineBlocksNotApplied, eval_time: 9m}
      - alertname: InlineBlocksNotApplied
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, part: kernel}
            exp_annotations:
              summary: Decisions do not reach the kernel
              description: The ipsets cannot be written. Run `inline doctor`.

  - interval: 1m
    input_series:
      - {series: 'inline_web_up', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: InlineWebGateDown, eval_time: 1m}
      - {alertname: InlineWebGateDown, eval_time: 9m}
      - alertname: InlineWebGateDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The web gate is not serving
              description: nginx gets no decisions. The log says why.

  - interval: 1m
    input_series:
      - {series: 'inline_web_log_up', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: InlineAccessLogUnreadable, eval_time: 1m}
      - {alertname: InlineAccessLogUnreadable, eval_time: 9m}
      - alertname: InlineAccessLogUnreadable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The access log cannot be read
              description: No log rule can fire. Check http.access_log.

  - interval: 1m
    input_series:
      - {series: 'inline_kafka_up', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: InlineKafkaDown, eval_time: 1m}
      - {alertname: InlineKafkaDown, eval_time: 9m}
      - alertname: InlineKafkaDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No Kafka broker answers
              description: This gateway keeps its own decisions, but shares none.

  - interval: 1m
    input_series:
      - {series: 'inline_kafka_up', values: 1x10 0x10}
      - {series: 'inline_kafka_topic_up{topic="bans"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: InlineKafkaTopicUnusable, eval_time: 9m}
      - {alertname: InlineKafkaDown, eval_time: 20m}
      - alertname: InlineKafkaTopicUnusable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, topic: bans}
            exp_annotations:
              summary: The Kafka topic bans is missing or forbidden
              description: "`inline status` says which. Check the topic's name and the broker's ACLs."

  - interval: 1m
    input_series:
      - {series: 'inline_feed_up{feed="drop"}', values: 1x10 0x70}
    alert_rule_test:
      - {alertname: InlineFeedFailing, eval_time: 60m}
      - alertname: InlineFeedFailing
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, feed: drop}
            exp_annotations:
              summary: The feed drop is not being refreshed
              description: Its old list stays in force for now. `inline status` says why.

  - interval: 1m
    input_series:
      - {series: 'inline_faults{kind="overloaded"}', values: 0x18 1 0}
    alert_rule_test:
      - {alertname: InlineFault, eval_time: 1m}
      - {alertname: InlineFault, eval_time: 9m}
      - alertname: InlineFault
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, kind: overloaded}
            exp_annotations:
              summary: Inline is not fully protecting
              description: The fault is overloaded. See `inline status` and the log.

  - interval: 1m
    input_series:
      - {series: 'inline_conntrack_entries', values: 10 90 10x8 90x10}
      - {series: 'inline_conntrack_capacity', values: 100x21}
    alert_rule_test:
      - {alertname: InlineConntrackFilling, eval_time: 1m}
      - {alertname: InlineConntrackFilling, eval_time: 9m}
      - alertname: InlineConntrackFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The conntrack table is nearly full
              description: Once it is full, new flows are dropped. Raise nf_conntrack_max.

  - interval: 1m
    input_series:
      - {series: 'inline_notifications_total{receiver="1",result="failed"}', values: 0x15 1x5}
    alert_rule_test:
      - {alertname: InlineNotificationsLost, eval_time: 1m}
      - {alertname: InlineNotificationsLost, eval_time: 9m}
      - alertname: InlineNotificationsLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, receiver: "1", result: failed}
            exp_annotations:
              summary: A receiver did not get an event
              description: See `inline status`, and try `inline notify test`.

  - interval: 1m
    input_series:
      - {series: 'inline_attack_store_up', values: 1 0 1x8 0x10}
    alert_rule_test:
      - {alertname: InlineAttackStoreFailing, eval_time: 1m}
      - {alertname: InlineAttackStoreFailing, eval_time: 9m}
      - alertname: InlineAttackStoreFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Attacks are not being recorded
              description: A restart would lose them. Check the disk under state_dir.

  # An attack of ten seconds, which no scrape saw under way.
  - interval: 1m
    input_series:
      - {series: 'inline_attacks', values: 0x20}
      - {series: 'inline_attacks_total', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: InlineUnderAttack, eval_time: 9m}
      - {alertname: InlineUnderAttack, eval_time: 20m}
      - alertname: InlineUnderAttack
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: An attack is under way, or has just ended
              description: See `inline top` and `inline attacks --since 1h`.
