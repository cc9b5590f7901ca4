# Recording rules and alerts. docs/alerts.md explains the method and has a runbook entry for each alert.
# The dashboard does not need these rules; a test keeps its queries and theirs in agreement.
groups:
  - name: hangup-leaks
    rules:
      # Names the node of each kubelet target, however it is labelled. Both sides of a join are cut to one
      # row, for a kubelet that is scraped twice or whose address another node took.
      - record: hangup:kubelet_target:info
        expr: group by (cluster, job, instance, node) (topk by (cluster, job, instance) (1, kubelet_node_name))
      - record: hangup:kubelet:info
        expr: group by (cluster, node) (hangup:kubelet_target:info)

      # The kubelet creates these series at the first request for a path, hence the zeros.
      - record: hangup:kubelet_streams:sum
        expr: |
          max by (cluster, node) (
            max by (cluster, job, instance) (sum without (method, path, long_running, server_type) (
              kubelet_http_inflight_requests{path=~"exec|attach|portForward"}))
            * on (cluster, job, instance) group_left (node) hangup:kubelet_target:info)
          or 0 * hangup:kubelet:info
      - record: hangup:kubelet_lasting_streams:sum
        expr: |
          max by (cluster, node) (
            max by (cluster, job, instance) (sum without (method, path, long_running, server_type) (
              min_over_time(kubelet_http_inflight_requests{path=~"exec|attach|portForward"}[10m])))
            * on (cluster, job, instance) group_left (node) hangup:kubelet_target:info)
          or 0 * hangup:kubelet:info
      - record: hangup:kubelet_log_requests:sum
        expr: |
          max by (cluster, node) (
            max by (cluster, job, instance) (sum without (method, path, long_running, server_type) (
              kubelet_http_inflight_requests{path="containerLogs"}))
            * on (cluster, job, instance) group_left (node) hangup:kubelet_target:info)
          or 0 * hangup:kubelet:info
      # hangup gives each log a connection of its own to the kubelet, where the apiserver would share one.
      - record: hangup:log_connections:sum
        expr: |
          hangup:kubelet_log_requests:sum and on (cluster, node) hangup_active_sessions
          or 0 * group by (cluster, node) (hangup:kubelet:info or hangup_active_sessions)
      # A session that was taken over is in none of the kubelet's metrics, so it can explain no stream there.
      - record: hangup:unowned_streams:sum
        expr: |
          clamp_min(
            hangup:kubelet_streams:sum
            - max by (cluster, node) (sum without (guard) (hangup_session_guards{guard!="takeover"})), 0)
          or hangup:kubelet_streams:sum

      - record: hangup:open_fds:max
        labels: {component: kubelet}
        expr: |
          max by (cluster, node) (
            max by (cluster, job, instance) (process_open_fds)
            * on (cluster, job, instance) group_left (node) hangup:kubelet_target:info)
      - record: hangup:open_fds:max
        labels: {component: containerd}
        expr: max by (cluster, node) (process_open_fds{job="containerd"})
      - record: hangup:open_fds:max
        labels: {component: hangup}
        expr: max by (cluster, node) (hangup_process_open_fds)
      - record: hangup:fd_limit:max
        labels: {component: kubelet}
        expr: |
          max by (cluster, node) (
            max by (cluster, job, instance) (process_max_fds)
            * on (cluster, job, instance) group_left (node) hangup:kubelet_target:info)
      - record: hangup:fd_limit:max
        labels: {component: containerd}
        expr: max by (cluster, node) (process_max_fds{job="containerd"})
      - record: hangup:fd_limit:max
        labels: {component: hangup}
        expr: max by (cluster, node) (hangup_process_max_fds)

      - record: hangup:unexplained_fds:sum
        labels: {component: kubelet}
        expr: |
          hangup:open_fds:max{component="kubelet"} - on (cluster, node) (
            2 * (hangup:kubelet_streams:sum - hangup:unowned_streams:sum + hangup:kubelet_log_requests:sum)
            + hangup:log_connections:sum)
      - record: hangup:unexplained_fds:sum
        labels: {component: containerd}
        expr: |
          hangup:open_fds:max{component="containerd"} - on (cluster, node) (
            5 * sum by (cluster, node) (
              hangup:kubelet_lasting_streams:sum
              or max by (cluster, node, guard) (min_over_time(hangup_session_guards{guard="takeover"}[10m])))
            + max by (cluster, node) (
              max by (cluster, job, instance) (
                4 * kubelet_running_pods
                + ignoring (container_state) 8 * kubelet_running_containers{container_state="running"})
              * on (cluster, job, instance) group_left (node) hangup:kubelet_target:info))
      - record: hangup:unexplained_fds:sum
        labels: {component: hangup}
        expr: |
          max by (cluster, node) (hangup_process_open_fds - 2 * hangup_active_sessions - hangup_connections)
          - hangup:log_connections:sum
      - record: hangup:unexplained_fds:sum
        labels: {component: apiserver}
        expr: |
          2 * (
            max by (cluster) (sum by (cluster, job, service) (
              apiserver_longrunning_requests{resource="pods", subresource=~"exec|attach|portforward"}))
            - sum by (cluster) (
              hangup:kubelet_streams:sum
              or max by (cluster, node, guard) (hangup_session_guards{guard="takeover"})))

      # A low quantile ignores bursts, and also the dips that come of scraping two targets at different times.
      - record: hangup:unexplained_fds:floor10m
        expr: quantile_over_time(0.2, hangup:unexplained_fds:sum[10m])

      # Exists only for what leaks: its floor rose by 10 in each of the last two hours, or by 50 where what
      # is in use can only be estimated. A slow leak in the kubelet shows over two half days.
      - record: hangup:leaked_fds:per_hour
        expr: |
          (
            hangup:unexplained_fds:floor10m{component=~"kubelet|hangup"} - hangup:unexplained_fds:floor10m offset 1h >= 10
            and hangup:unexplained_fds:floor10m offset 1h - hangup:unexplained_fds:floor10m offset 2h >= 10
          ) or (
            hangup:unexplained_fds:floor10m - hangup:unexplained_fds:floor10m offset 1h >= 50
            and hangup:unexplained_fds:floor10m offset 1h - hangup:unexplained_fds:floor10m offset 2h >= 50
          ) or (
            hangup:unexplained_fds:floor10m{component="kubelet"} - hangup:unexplained_fds:floor10m offset 12h >= 10
            and hangup:unexplained_fds:floor10m offset 12h - hangup:unexplained_fds:floor10m offset 24h >= 10
          ) / 12

      - alert: HangupLeakGrowing
        expr: hangup:leaked_fds:per_hour
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A process is leaking file descriptors.
          description: >-
            {{ $labels.component }}{{ with $labels.node }} on {{ . }}{{ end }} gains {{ $value | humanize }}
            descriptors an hour that no live session explains.
          runbook_url: docs/alerts.md#hangupleakgrowing
      - alert: HangupDescriptorsRunningOut
        expr: 3600 * (hangup:fd_limit:max - hangup:open_fds:max) / hangup:leaked_fds:per_hour < 12 * 3600
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A leak will use up a process's file descriptors within 12 hours.
          description: >-
            {{ $labels.component }} on {{ $labels.node }} reaches its limit in {{ $value | humanizeDuration }}.
          runbook_url: docs/alerts.md#hangupdescriptorsrunningout
      - alert: HangupDescriptorsNearLimit
        expr: hangup:open_fds:max / hangup:fd_limit:max > 0.8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A process is close to its limit on file descriptors.
          description: >-
            {{ $labels.component }} on {{ $labels.node }} uses {{ $value | humanizePercentage }} of its limit.
          runbook_url: docs/alerts.md#hangupdescriptorsnearlimit
      - alert: HangupStreamsStranded
        expr: |
          quantile_over_time(0.2, hangup:unowned_streams:sum[10m]) >= 1
          and on (cluster, node) hangup_active_sessions
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A kubelet holds streams that carry no session of hangup's.
          description: The kubelet on {{ $labels.node }} holds {{ $value | humanize }} such streams.
          runbook_url: docs/alerts.md#hangupstreamsstranded

      # The kubelet's count includes requests from before hangup started, so wait out the range. It counts
      # twice a session for which hangup had to ask again.
      - alert: HangupBypassed
        expr: |
          (
            sum by (cluster, node) (
              increase(hangup_sessions_opened_total[30m])
              or increase(hangup_takeovers_total{outcome=~"copy_lost|runtime_failed"}[30m]))
            + sum by (cluster, node) (increase(hangup_upgrades_refused_total[30m]))
          ) / (
            max by (cluster, node) (
              max by (cluster, job, instance) (sum without (method, path, long_running, server_type) (
                increase(kubelet_http_requests_total{path=~"exec|attach|portForward"}[30m])))
              * on (cluster, job, instance) group_left (node) hangup:kubelet_target:info) >= 3
          ) < 0.5
          and on (cluster, node) hangup_process_start_time_seconds < time() - 1800
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sessions reach a kubelet without passing through hangup.
          description: >-
            hangup on {{ $labels.node }} saw {{ $value | humanizePercentage }} of the sessions that the kubelet saw.
          runbook_url: docs/alerts.md#hangupbypassed

  - name: hangup-proxy
    rules:
      # A deleted pod takes its target with it. That counts for an hour, while the node is still there.
      - alert: HangupDown
        expr: |
          (
            group by (cluster, node) (up{job="hangup"})
            or group by (cluster, node) (max_over_time(up{job="hangup"}[1h])) and hangup:kubelet:info
          ) unless on (cluster, node) up{job="hangup"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: hangup does not answer.
          description: hangup on {{ $labels.node }} cannot be scraped.
          runbook_url: docs/alerts.md#hangupdown
      - alert: HangupNodeUnprotected
        expr: max by (cluster, node, cause) (hangup_auto_trust_refused) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: hangup runs, but leaves its node stock on purpose.
          description: "hangup does not protect {{ $labels.node }}: {{ $labels.cause }}."
          runbook_url: docs/alerts.md#hangupnodeunprotected
      - alert: HangupRedirectMissing
        expr: |
          max by (cluster, node) (hangup_redirect_enabled - hangup_redirect_active - hangup_draining) == 1
          unless on (cluster, node) hangup_auto_trust_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: hangup runs, but no rule steers the kubelet's traffic to it.
          description: hangup on {{ $labels.node }} has --redirect and no rule in place.
          runbook_url: docs/alerts.md#hangupredirectmissing
      # The average passes over a lapse of a minute, but not over one lapse after another. A process that has
      # been replaced still has an average, hence the `and`.
      - alert: HangupTakeoverMissing
        expr: |
          group by (cluster, node, guard) (
            avg_over_time(hangup_guard{guard=~"pacer|none"}[10m]) > 0.5
            and ignoring (guard) hangup_draining == 0)
          unless on (cluster, node) hangup_auto_trust_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sessions go through a kubelet, paced or with no guard.
          description: "hangup on {{ $labels.node }} does not take sessions over. Its guard is: {{ $labels.guard }}."
          runbook_url: docs/alerts.md#hanguptakeovermissing
      - alert: HangupSessionsStuck
        expr: |
          sum by (cluster, node) (hangup_stalled_sessions) >= 5
          or sum by (cluster, node) (min_over_time(hangup_sessions{state!~"opening|open"}[5m])) >= 5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Sessions stay stalled or half-closed.
          description: "{{ $value }} sessions on {{ $labels.node }} are stalled or half-closed."
          runbook_url: docs/alerts.md#hangupsessionsstuck
      - alert: HangupSessionsNearLimit
        expr: max by (cluster, node) (hangup_active_sessions / hangup_max_sessions) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: hangup is close to --max-sessions.
          description: hangup on {{ $labels.node }} uses {{ $value | humanizePercentage }} of its sessions.
          runbook_url: docs/alerts.md#hangupsessionsnearlimit
      # Malformed requests are the caller's fault, and any port scanner sends them.
      - alert: HangupRefusingRequests
        expr: |
          sum by (cluster, node, cause) (
            increase(hangup_refusals_total{cause!~"bad_request|headers_too_large"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: hangup keeps turning requests away.
          description: "hangup on {{ $labels.node }} refuses requests: {{ $labels.cause }}."
          runbook_url: docs/alerts.md#hanguprefusingrequests
      - alert: HangupCertificateExpiring
        expr: min by (cluster, node, certificate) (hangup_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations: &expiring
          summary: A certificate that hangup uses is about to expire.
          description: >-
            The {{ $labels.certificate }} certificate on {{ $labels.node }} has {{ $value | humanizeDuration }} left.
          runbook_url: docs/alerts.md#hangupcertificateexpiring
      - alert: HangupCertificateExpiring
        expr: min by (cluster, node, certificate) (hangup_certificate_expiry_timestamp_seconds) - time() < 86400
        for: 15m
        labels: {severity: critical}
        annotations: *expiring
      - alert: HangupCertificateReloadFailing
        expr: max by (cluster, node, certificate) (hangup_certificate_reload_failing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: hangup cannot use the certificate files on disk.
          description: hangup on {{ $labels.node }} still uses its last good {{ $labels.certificate }} certificate.
          runbook_url: docs/alerts.md#hangupcertificatereloadfailing
      - alert: HangupKubeletBundleStale
        expr: max by (cluster, node) (hangup_client_ca_bundle_stale) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A kubelet's bundle of client CAs no longer matches the cluster's CA.
          description: hangup cannot bring the bundle on {{ $labels.node }} up to date.
          runbook_url: docs/alerts.md#hangupkubeletbundlestale
      - alert: HangupAuditLinesLost
        expr: sum by (cluster, node) (increase(hangup_log_lines_dropped_total{log="audit"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Sessions are missing from the audit log.
          description: hangup on {{ $labels.node }} dropped about {{ $value | humanize }} audit lines in 30 minutes.
          runbook_url: docs/alerts.md#hangupauditlineslost

  - name: hangup-policy
    rules:
      - alert: HangupPolicyReloadFailing
        expr: max by (cluster, node) (hangup_policy_reload_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: hangup cannot use its policy file.
          description: hangup on {{ $labels.node }} still follows its last good rules, and would not start again.
          runbook_url: docs/alerts.md#hanguppolicyreloadfailing
      # Cuts are what rules are for. Many at once suggest a rule that matches too much.
      - alert: HangupPolicyCutsMany
        expr: sum by (cluster, node) (increase(hangup_policy_cuts_total[30m])) > 20
        labels: {severity: info}
        annotations:
          summary: Policy rules end many sessions.
          description: Rules ended about {{ $value | humanize }} sessions on {{ $labels.node }} in 30 minutes.
          runbook_url: docs/alerts.md#hanguppolicycutsmany
      # Declining to signal a process that is in doubt is ordinary, now and then.
      - alert: HangupCommandsNotStopped
        expr: |
          sum by (cluster, node, outcome) (increase(hangup_abandoned_commands_total{outcome=~"unable|survived"}[1h])) > 0
          or sum by (cluster, node, outcome) (
            increase(hangup_abandoned_commands_total{outcome=~"ambiguous|not_found"}[1h])) > 10
        labels: {severity: warning}
        annotations:
          summary: Abandoned commands that should have been hung up may run on.
          description: "About {{ $value | humanize }} commands on {{ $labels.node }} in the last hour: {{ $labels.outcome }}."
          runbook_url: docs/alerts.md#hangupcommandsnotstopped

  # These have data only with --node-audit-interval.
  - name: hangup-node
    rules:
      # "Unless it is known not to be Ready" also works without kube-state-metrics.
      - alert: HangupAddressPoolNearlyFull
        expr: |
          max by (cluster, node, network, subnet) (hangup_node_pool_leases / (hangup_node_pool_addresses > 0)) > 0.9
          unless on (cluster, node) kube_node_status_condition{condition="Ready", status="true"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A node that takes pods is running out of addresses for them.
          description: "{{ $labels.subnet }} on {{ $labels.node }} is {{ $value | humanizePercentage }} leased."
          runbook_url: docs/alerts.md#hangupaddresspoolnearlyfull
      # Stranded and stalled sockets have alerts of their own, and any killed client may orphan a process.
      - alert: HangupNodeLeftovers
        expr: |
          max by (cluster, node, kind) (
            hangup_node_findings{kind=~"stale_lease|dead_sandbox|stuck_pod|orphaned_directory"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Something on a node has outlived its pod.
          description: "The audit of {{ $labels.node }} has {{ $value }} findings of the kind {{ $labels.kind }}."
          runbook_url: docs/alerts.md#hangupnodeleftovers
      - alert: HangupNodeAuditBlind
        expr: |
          max by (cluster, node, check) (hangup_node_check_up) == 0
          or time() - max by (cluster, node) (hangup_node_audit_timestamp_seconds) > 2 * 3600
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A node's audit gives no answer, so its findings are out of date.
          description: The audit of {{ $labels.node }} has no recent result{{ with $labels.check }} for {{ . }}{{ end }}.
          runbook_url: docs/alerts.md#hangupnodeauditblind
