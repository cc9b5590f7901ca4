# Recording rules and alerts. docs/alerts.md explains the method and has a runbook entry for each alert.
# The dashboard's first screen reads what these rules record.
groups:
  - name: hangup-leaks
    rules:
      # Names the node of each kubelet target, however it is labelled. Both sides of a join are cut to one
      # row, for a kubelet that is scraped twice or whose address another node took.
      - record: hangup:kubelet_target:info
        expr: group by (cluster, job, instance, node) (topk by (cluster, job, instance) (1, kubelet_node_name))
      - record: hangup:kubelet:info
        expr: group by (cluster, node) (hangup:kubelet_target:info)

      # A node has a row for each reason why hangup does not protect it.
      - record: hangup:unprotected:info
        labels: {why: no_hangup}
        expr: hangup:kubelet:info unless on (cluster, node) hangup_draining
      - record: hangup:unprotected:info
        labels: {why: left_stock}
        expr: group by (cluster, node, cause) (hangup_auto_trust_refused == 1)
      # A newer process answers in place of a draining one, so this node has no other that is ready.
      - record: hangup:unprotected:info
        labels: {why: draining}
        expr: min by (cluster, node) (hangup_draining) == 1
      - record: hangup:unprotected:info
        labels: {why: stood_down}
        expr: group by (cluster, node, cause) (hangup_redirect_stood_down == 1)
      - record: hangup:unprotected:info
        labels: {why: no_redirect}
        expr: |
          min by (cluster, node) (hangup_redirect_enabled - hangup_redirect_active - hangup_draining) == 1
          unless on (cluster, node) (hangup_auto_trust_refused == 1 or hangup_redirect_stood_down == 1)
      - record: hangup:unprotected:info
        labels: {why: no_guard}
        expr: |
          min by (cluster, node) (hangup_guard{guard="none"}) == 1
          unless on (cluster, node) (hangup_auto_trust_refused == 1 or hangup_draining == 1)

      - record: hangup:kubelet_upgrades:increase30m
        expr: |
          max by (cluster, node) (
            max by (cluster, job, instance) (sum without (method, path, long_running, server_type) (
              increase(kubelet_http_requests_total{path=~"exec|attach|portForward"}[30m])))
            * on (cluster, job, instance) group_left (node) hangup:kubelet_target:info)
      # The kubelet counts twice a session for which hangup had to ask again.
      - record: hangup:upgrades:increase30m
        expr: |
          sum by (cluster, node) (
            increase(hangup_sessions_opened_total[30m])
            or increase(hangup_takeovers_total{outcome=~"copy_lost|runtime_failed"}[30m]))
          + sum by (cluster, node) (increase(hangup_upgrades_refused_total[30m]))
      # The kubelet's count may include a time when hangup was not in the path, so wait out the range.
      - record: hangup:unprotected:info
        labels: {why: bypassed}
        expr: |
          group by (cluster, node) (hangup:upgrades:increase30m / (hangup:kubelet_upgrades:increase30m >= 3) < 0.5)
          and on (cluster, node) hangup_process_start_time_seconds < time() - 1800
          unless on (cluster, node) max_over_time(hangup:unprotected:info{why!~"bypassed|no_guard"}[30m])
      - record: hangup:protected:bool
        expr: 0 * group by (cluster, node) (hangup:unprotected:info) or group by (cluster, node) (hangup_draining)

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
      # The logs that cost the answering process a descriptor: all sessions and logs, less those that drain
      # elsewhere, less its own sessions. The kubelet's count serves for 0.2.0, and while this process drains.
      - record: hangup:own_logs:sum
        expr: |
          max by (cluster, node) (
            sum without (guard) (hangup_session_guards) + hangup_followed_logs
            - hangup_draining_sessions - hangup_active_sessions
            and hangup_draining == 0)
          or hangup:log_connections:sum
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
          - hangup:own_logs:sum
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

      # A process leaks if its floor rose by 10 in each of the last two hours, or by 50 where what is in use can
      # only be estimated. A slow leak in the kubelet shows over two half days.
      - record: hangup:unexplained_fds:rise1h
        expr: hangup:unexplained_fds:floor10m - hangup:unexplained_fds:floor10m offset 1h
      - record: hangup:unexplained_fds:rise12h
        expr: hangup:unexplained_fds:floor10m{component="kubelet"} - hangup:unexplained_fds:floor10m offset 12h
      - record: hangup:leaked_fds:per_hour
        expr: |
          (hangup:unexplained_fds:rise1h{component=~"kubelet|hangup"} >= 10 and hangup:unexplained_fds:rise1h offset 1h >= 10)
          or (hangup:unexplained_fds:rise1h >= 50 and hangup:unexplained_fds:rise1h offset 1h >= 50)
          or (hangup:unexplained_fds:rise12h >= 10 and hangup:unexplained_fds:rise12h offset 12h >= 10) / 12
      - record: hangup:fds_run_out:seconds
        expr: 3600 * (hangup:fd_limit:max - hangup:open_fds:max) / hangup:leaked_fds:per_hour

      # Where new sessions go round hangup, a stream that it does not know may well be alive.
      - record: hangup:leftovers:sum
        labels: {kind: stranded_stream}
        expr: |
          min_over_time(hangup:unowned_streams:sum[30m]) > 0 and hangup:unowned_streams:sum offset 30m
          unless on (cluster, node) max_over_time(hangup:unprotected:info{why!="no_guard"}[10m])
      # The audit's stranded sockets are counted above, and any killed client may orphan a process.
      - record: hangup:leftovers:sum
        expr: |
          max by (cluster, node, kind) (
            hangup_node_findings{kind=~"stale_lease|dead_sandbox|stuck_pod|orphaned_directory"}) > 0

      # 5 is running out, 4 leaking, 3 leftovers, 2 no leak, and 1 too early to tell. The first that holds wins.
      - record: hangup:leak_verdict:code
        expr: |
          5 * group by (cluster, node) (hangup:open_fds:max / hangup:fd_limit:max > 0.8)
          or 4 * group by (cluster, node) (hangup:leaked_fds:per_hour)
          or 3 * group by (cluster, node) (hangup:leftovers:sum)
          or 2 * (hangup:kubelet:info and on (cluster, node) hangup:unexplained_fds:rise1h offset 1h)
          or hangup:kubelet:info

      - alert: HangupLeakGrowing
        expr: hangup:leaked_fds:per_hour
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A process is leaking file descriptors.
          description: >-
            {{ $labels.component }}{{ with $labels.node }} on {{ . }}{{ end }} gains {{ $value | humanize }}
            descriptors an hour that no live session explains.
      - alert: HangupDescriptorsRunningOut
        expr: hangup:fds_run_out:seconds < 12 * 3600
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A leak will use up a process's file descriptors within 12 hours.
          description: >-
            {{ $labels.component }} on {{ $labels.node }} reaches its limit in {{ $value | humanizeDuration }}.
      - alert: HangupDescriptorsNearLimit
        expr: hangup:open_fds:max / hangup:fd_limit:max > 0.8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A process is close to its limit on file descriptors.
          description: >-
            {{ $labels.component }} on {{ $labels.node }} uses {{ $value | humanizePercentage }} of its limit.

  - name: hangup-proxy
    rules:
      # A namespace's counter appears at 1, which `increase` would miss. This copy runs two minutes late, and so
      # can begin at 0. A PodMonitor labels the target with its namespace, and renames the counter's label.
      - record: hangup:abnormal_ends:total
        expr: |
          max by (cluster, node, namespace, reason) (label_replace(
            hangup_abnormal_ends_total offset 2m
            or 0 * hangup_abnormal_ends_total and on (cluster, node) hangup_draining offset 2m,
            "namespace", "$1", "exported_namespace", "(.+)"))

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
      - alert: HangupNodeUnprotected
        expr: max by (cluster, node, cause) (hangup_auto_trust_refused) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: hangup runs, but leaves its node stock on purpose.
          description: "hangup does not protect {{ $labels.node }}: {{ $labels.cause }}."
      - alert: HangupBypassed
        expr: group by (cluster, node) (hangup:unprotected:info{why="bypassed"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sessions reach a kubelet without passing through hangup.
          description: hangup on {{ $labels.node }} saw under half of the sessions that the kubelet saw.
      # The average passes over one short spell, but not over a redirect that keeps coming back in vain.
      - alert: HangupRedirectStoodDown
        expr: |
          group by (cluster, node, cause) (
            avg_over_time(hangup_redirect_stood_down[10m]) > 0.5
            and ignoring (cause) hangup_draining == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Connections that are steered to hangup do not arrive, so it has left its node stock.
          description: "The redirect on {{ $labels.node }} has stood down: {{ $labels.cause }}."
      - alert: HangupRedirectMissing
        expr: group by (cluster, node) (hangup:unprotected:info{why="no_redirect"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: hangup runs, but no rule steers the kubelet's traffic to it.
          description: hangup on {{ $labels.node }} has --redirect and no rule in place.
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
      - alert: HangupSessionsNearLimit
        expr: max by (cluster, node) (hangup_active_sessions / hangup_max_sessions) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: hangup is close to --max-sessions.
          description: hangup on {{ $labels.node }} uses {{ $value | humanizePercentage }} of its sessions.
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
      - alert: HangupCertificateExpiring
        expr: min by (cluster, node, certificate) (hangup_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations: &expiring
          summary: A certificate that hangup uses is about to expire.
          description: >-
            The {{ $labels.certificate }} certificate on {{ $labels.node }} has {{ $value | humanizeDuration }} left.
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
      - alert: HangupKubeletBundleStale
        expr: max by (cluster, node) (hangup_client_ca_bundle_stale) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A kubelet's bundle of client CAs no longer matches the cluster's CA.
          description: hangup cannot bring the bundle on {{ $labels.node }} up to date.
      - alert: HangupAuditLinesLost
        expr: sum by (cluster, node, log) (increase(hangup_log_lines_dropped_total{log=~"audit|history"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Sessions are missing from the audit log or the history.
          description: hangup on {{ $labels.node }} dropped about {{ $value | humanize }} {{ $labels.log }} lines in 30 minutes.

  - name: hangup-policy
    rules:
      - alert: HangupPolicyReloadFailing
        expr: max by (cluster, node) (hangup_policy_reload_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: hangup cannot use its policy file.
          description: hangup on {{ $labels.node }} still follows its last good rules, and would not start again.
      - alert: HangupCommandsNotStopped
        expr: sum by (cluster, node, outcome) (increase(hangup_abandoned_commands_total{outcome=~"unable|survived"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Abandoned commands that should have been hung up may run on.
          description: "About {{ $value | humanize }} commands on {{ $labels.node }} in the last hour: {{ $labels.outcome }}."

  # This has data only with --node-audit-interval.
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
