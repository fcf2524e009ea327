rule_files: [../../deploy/alerts.yaml]
tests:
  - name: A fault alerts once for two collectors, and stops when it has gone. A notice never does.
    interval: 1m
    input_series:
      - series: ranktrace_finding_share{instance="a",service="shop",pipeline="search",check="c",operator="rerank",severity="fault"}
        values: 0.25x20 stale
      - series: ranktrace_finding_share{instance="b",service="shop",pipeline="search",check="c",operator="rerank",severity="fault"}
        values: 0.2x20 stale
      - series: ranktrace_finding_share{instance="a",service="shop",pipeline="search",check="d",operator="acl",severity="notice"}
        values: 1x30
      - series: ranktrace_finding_share{instance="a",service="shop",pipeline="search",check="e",severity="change"}
        values: 0.5x20
    alert_rule_test:
      - {eval_time: 4m, alertname: RanktraceFault}
      - eval_time: 12m
        alertname: RanktraceFault
        exp_alerts:
          - exp_labels: {service: shop, pipeline: search, check: c, operator: rerank, severity: critical}
            exp_annotations:
              summary: "shop/search: c at rerank, in 25% of recent searches."
              description: The explorer's Production page and `ranktrace diagnose` give the evidence and what to try.
      - {eval_time: 22m, alertname: RanktraceFault}
      - eval_time: 12m
        alertname: RanktraceChange
        exp_alerts:
          - exp_labels: {service: shop, pipeline: search, check: e, severity: warning}
            exp_annotations:
              summary: "shop/search: the pipeline behaves differently than before (e)."
              description: The explorer's Production page and `ranktrace diagnose` say what moved, and since when.

  - name: Findings are stale only where their time stands still.
    interval: 1m
    input_series:
      - {series: 'ranktrace_findings_timestamp_seconds{instance="working"}', values: 0+60x40}
      - {series: 'ranktrace_findings_timestamp_seconds{instance="stuck"}', values: 0+60x5 300x35}
    promql_expr_test:
      - {eval_time: 19m, expr: ALERTS}
      - eval_time: 35m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="RanktraceFindingsStale",instance="stuck"}', value: 1}]

  - name: New losses alert, those in a first report too. Old ones, and counts that are no loss, do not.
    interval: 1m
    input_series:
      - {series: 'ranktrace_sdk_health{instance="a",service="old",count="dropped"}', values: 7x60}
      - {series: 'ranktrace_sdk_health{instance="a",service="old",count="recorded"}', values: 0+100x60}
      - {series: 'ranktrace_sdk_health{instance="a",service="rising",count="dropped"}', values: 0x30 3x30}
      - {series: 'ranktrace_sdk_health{instance="a",service="new",count="capture_failures"}', values: _x30 2x30}
      - {series: 'ranktrace_spans_total{instance="a",outcome="stored"}', values: 0+100x60}
      - {series: 'ranktrace_spans_total{instance="a",outcome="rejected"}', values: 0x30 5x30}
      - {series: 'ranktrace_requests_total{instance="a",transport="http",status="200"}', values: 0+10x60}
      - {series: 'ranktrace_requests_total{instance="a",transport="http",status="503"}', values: 0x26 1+1x14 15x19}
    promql_expr_test:
      - {eval_time: 25m, expr: ALERTS}
      - eval_time: 40m
        expr: count by (alertname, service) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="RanktraceSdkLosses",service="rising"}', value: 1}
          - {labels: '{alertname="RanktraceSdkLosses",service="new"}', value: 1}
          - {labels: '{alertname="RanktraceSpansRejected"}', value: 1}
          - {labels: '{alertname="RanktraceRequestsRefused"}', value: 1}
      - {eval_time: 55m, expr: ALERTS}
