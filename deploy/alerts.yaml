# Prometheus alert rules for a collector's /metrics. Name this file under `rule_files`.
# Collectors that share a store give the same findings and SDK counts, so those rules leave out `instance`.
groups:
  - name: ranktrace
    rules:
      - alert: RanktraceFault
        expr: max without (instance) (ranktrace_finding_share{severity="fault"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.service }}/{{ $labels.pipeline }}: {{ $labels.check }} at
            {{ or $labels.operator "the pipeline" }}, in {{ $value | humanizePercentage }} of recent searches.
          description: The explorer's Production page and `ranktrace diagnose` give the evidence and what to try.

      - alert: RanktraceChange
        expr: max without (instance) (ranktrace_finding_share{severity="change"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.service }}/{{ $labels.pipeline }}: {{ or $labels.operator "the pipeline" }}
            behaves differently than before ({{ $labels.check }}).
          description: The explorer's Production page and `ranktrace diagnose` say what moved, and since when.

      - alert: RanktraceFindingsStale
        expr: time() - ranktrace_findings_timestamp_seconds > 900
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has not checked its searches for 15 minutes, so a fault would raise no alert."
          description: The collector's log gives the cause.

      # A service's first report can already hold losses, so a count with no past is compared with zero.
      - alert: RanktraceSdkLosses
        expr: |
          max without (instance) (ranktrace_sdk_health{count=~"dropped|rejected_spans|feedback_dropped|capture_failures|redaction_failures"})
          > (
            max without (instance) (last_over_time(ranktrace_sdk_health[1d] offset 15m))
            or 0 * max without (instance) (ranktrace_sdk_health)
          )
        labels:
          severity: warning
        annotations:
          summary: "The SDK of {{ $labels.service }} is losing data: its count `{{ $labels.count }}` rose in the last 15 minutes."
          description: The service's log gives the cause. Its searches are not affected.

      - alert: RanktraceSpansRejected
        expr: increase(ranktrace_spans_total{outcome="rejected"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} rejected spans in the last 15 minutes."
          description: The collector's log gives the reason.

      - alert: RanktraceRequestsRefused
        expr: sum without (status, transport) (rate(ranktrace_requests_total{status!="200"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps refusing traces."
          description: It is overloaded, its store is full or away, or a sender's requests are malformed.
