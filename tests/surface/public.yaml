# Every exported name. Those that the user docs show are promised. Written by `python -m tests.surface`.
#   2.name       a parameter that may be given second        name=value   its default
#   name!        one that must be given                      name<type>   a field, key or column
commands:
  ranktrace answers: [1.arguments!, --metric=VALUE..., --model=VALUE, --dataset=VALUE, --split=test, --queries=VALUE,
    --column=VALUE..., --corpus=VALUE, --base-url=VALUE, --api-key-env=VALUE, --max-tokens=VALUE, --input-price=VALUE,
    --output-price=VALUE, --concurrency=4, --no-cache, --db=VALUE, --json]
  ranktrace attribute: [1.argument1, --metric=VALUE, --by=VALUE..., --live, --callable=VALUE, --queries=VALUE, --column=VALUE...,
    --generate, --restart, --service=VALUE, --pipeline=VALUE, --version=VALUE, --since=VALUE, --until=VALUE, --limit=VALUE,
    --ray=VALUE, --db=VALUE, --json]
  ranktrace backup: [1.argument1!, --db=VALUE, --json]
  ranktrace baseline: [1.argument1!, 2.argument2!, --db=VALUE, --json]
  ranktrace compact: [--db!, --every=VALUE, --grace=5m, --json]
  ranktrace compare: [1.argument1!, 2.argument2!, --policy=VALUE, --fail-on=VALUE..., --markdown=VALUE, --junit=VALUE,
    --html=VALUE, --db=VALUE, --json]
  ranktrace delete: [--trace=VALUE..., --doc=VALUE..., --run=VALUE..., --with-runs, --db=VALUE, --json]
  ranktrace demo: [--db=VALUE, --json]
  ranktrace diagnose: [1.argument1, --accept=VALUE..., --unaccept=VALUE..., --service=VALUE, --pipeline=VALUE, --version=VALUE,
    --since=VALUE, --until=VALUE, --ray=VALUE, --db=VALUE, --json]
  ranktrace difficulty: []
  ranktrace difficulty predict: [1.argument1!, 2.arguments, --queries=VALUE, --column=VALUE..., --db=VALUE, --json]
  ranktrace difficulty report: [1.argument1!, --db=VALUE, --json]
  ranktrace difficulty train: [1.argument1!, --metric=VALUE, --below=0.5, --db=VALUE, --json]
  ranktrace evaluate: [1.argument1, --dataset=VALUE, --split=test, --queries=VALUE, --qrels=VALUE, --column=VALUE...,
    --grade=VALUE..., --corpus=VALUE, --limit=VALUE, --trec-run=VALUE, --no-store, --metric=VALUE..., --match-on=VALUE...,
    --match-pattern=VALUE, --exclude-query-id, --approved-only, --include-unjudged, --k=VALUE, --concurrency=1,
    --timeout=VALUE, --retries=0, --warmup=0, --seed=VALUE, --resume, --header=VALUE..., --field=VALUE..., --name=VALUE,
    --tag=VALUE..., --notes=VALUE, --revision=VALUE..., --index-incomplete, --cost-per-query=VALUE, --ray=VALUE,
    --db=VALUE, --json]
  ranktrace explain: [1.argument1, --query=VALUE, --trace=VALUE, --doc=VALUE, --k=VALUE, --corpus=VALUE, --live,
    --callable=VALUE, --depth=VALUE, --queries=VALUE, --column=VALUE..., --generate, --db=VALUE, --json]
  ranktrace export: [1.argument1!, --db=VALUE, --json]
  ranktrace health: [--service=VALUE, --db=VALUE, --json]
  ranktrace import: [1.arguments!, --db=VALUE, --json]
  ranktrace init: [1.argument1=., --schema, --json]
  ranktrace integrate: [1.argument1!, 2.argument2=plan, --call=VALUE, --query=VALUE..., --timeout=300, --force,
    --db=VALUE, --json]
  ranktrace judge: [1.arguments!, --model!, --depth=10, --only-unjudged, --prompt=VALUE, --metric=VALUE..., --save-qrels=VALUE,
    --dataset=VALUE, --split=test, --queries=VALUE, --column=VALUE..., --corpus=VALUE, --base-url=VALUE, --api-key-env=VALUE,
    --max-tokens=VALUE, --input-price=VALUE, --output-price=VALUE, --concurrency=4, --no-cache, --db=VALUE, --json]
  ranktrace mcp: [1.argument1=., --db=VALUE]
  ranktrace prune: [--max-age=VALUE, --max-size=VALUE, --db=VALUE, --json]
  ranktrace queries: [1.argument1!, --service=VALUE, --pipeline=VALUE, --version=VALUE, --since=VALUE, --until=VALUE,
    --limit=200, --seed=0, --db=VALUE, --json]
  ranktrace replay: [1.argument1, --without=VALUE..., --set=VALUE..., --metric=VALUE..., --query=VALUE..., --audit=0,
    --live, --callable=VALUE, --queries=VALUE, --column=VALUE..., --generate, --restart, --service=VALUE, --pipeline=VALUE,
    --version=VALUE, --since=VALUE, --until=VALUE, --limit=VALUE, --ray=VALUE, --db=VALUE, --json]
  ranktrace report: [1.argument1!, 2.argument2, --metric=VALUE..., --csv, --markdown, --html, --trec, --db=VALUE,
    --json]
  ranktrace runs: [1.arguments, --metric=VALUE..., --tag=VALUE..., --limit=VALUE, --csv, --markdown, --db=VALUE,
    --json]
  ranktrace serve: [--db=VALUE..., --corpus=VALUE..., --host=127.0.0.1, --port=4318, --grpc-port=VALUE, --allow-host=VALUE...,
    --no-auth, --read-only, --memory=512MiB, --findings-window=1h, --max-age=VALUE, --max-size=VALUE]
  ranktrace snapshot: [1.argument1!, --out=VALUE, --since=VALUE, --qrels=VALUE, --column=VALUE..., --grade=VALUE...,
    --pin=VALUE, --json]
  ranktrace sql: [1.argument1!, --limit=1000, --db=VALUE, --json]
  ranktrace suggest: [1.argument1, --metric=VALUE, --margin=0.02, --live, --callable=VALUE, --queries=VALUE, --column=VALUE...,
    --generate, --restart, --service=VALUE, --pipeline=VALUE, --version=VALUE, --since=VALUE, --until=VALUE, --limit=VALUE,
    --db=VALUE, --json]
  ranktrace sweep: [1.argument1!, --dataset=VALUE, --no-cache, --resume, --latency-budget-ms=VALUE, --csv=VALUE,
    --plot=VALUE, --ray=VALUE, --db=VALUE, --json]
  ranktrace traces: [--service=VALUE, --pipeline=VALUE, --version=VALUE, --since=VALUE, --limit=20, --db=VALUE,
    --json]
  ranktrace tradeoffs: [1.argument1!, --min-gain=0.0, --metric=VALUE, --effects-csv=VALUE, --latency-budget-ms=VALUE,
    --csv=VALUE, --plot=VALUE, --db=VALUE, --json]
  ranktrace validate: [1.argument1, --dataset=VALUE, --queries=VALUE, --qrels=VALUE, --column=VALUE..., --grade=VALUE...,
    --corpus=VALUE, --split=test, --match-on=VALUE..., --match-pattern=VALUE, --json]
http:
  DELETE /api/v1/traces/{trace}/judgments: [trace!, document!, db, return<None>]
  GET /: []
  GET /api: []
  GET /api/v1/compare: [baseline='', candidate='', metric='ndcg@10', margin=0.02, return<ranktrace_evaluation.Comparison>]
  GET /api/v1/document: [id!, run, db, page=1, return<object>]
  GET /api/v1/document result: [id<str>, summary<str>, text<str|None>, appearances<object>]
  GET /api/v1/document result.appearances: [total<int>, page<int>, pages<int>, items<list(object)>]
  GET /api/v1/document result.appearances.items: [trace<str|None>, query_id<str|None>, query<str|None>, journey<object>]
  GET /api/v1/document result.appearances.items.journey: [id<str>, account<str>, cause<str>, grade<float|None>,
    text<str|None>, steps<list(object)>, margin<str|None>, without<str|None>, set<str|None>, chunks<list(str)>,
    parent<str|None>, presence<object|None>]
  GET /api/v1/document result.appearances.items.journey.presence: [state<str>, sentence<str>, near<list(object)>,
    trace<str|None>, stored_as<str|None>]
  GET /api/v1/document result.appearances.items.journey.presence.near: [id<str>, difference<str>]
  GET /api/v1/document result.appearances.items.journey.presence.near.difference is one of: [case, punctuation,
    zeros, chunk, affix, typo, digits]
  GET /api/v1/document result.appearances.items.journey.presence.state is one of: [indexed, in_corpus, misspelled,
    not_in_corpus, not_indexed, unknown]
  GET /api/v1/document result.appearances.items.journey.steps: [operator<str>, state<str>, rank<int|None>, score<float|None>,
    size<int|None>]
  GET /api/v1/document result.appearances.items.journey.steps.state is one of: [returned, recovered, dropped, replaced,
    absent, failed, unknown]
  GET /api/v1/findings: [db, service, pipeline, version, window='24h', run, return<ranktrace_evaluation.Findings>]
  GET /api/v1/judgments: [db, service, pipeline, return<object>]
  GET /api/v1/judgments result: [queries<list(object)>]
  GET /api/v1/judgments result.queries: [id<str>, text<str>, relevant_doc_ids<map(float)>, redacted<bool>]
  GET /api/v1/production: [db, service, pipeline, version, window='24h', return<object>]
  GET /api/v1/production result: [summary<str>, period<object>, whole<object>, steps<list(object)>, sampled<int>,
    calls<list(object)>, health<object|None>]
  GET /api/v1/production result.calls: [start_ms<int|None>, name<str|None>, kind<str>, position<float>, calls<int>,
    failed<int>, incomplete<int>, empty<int>, short<int|None>, usual_length<int|None>, received<int>, dropped<int>,
    sampled<int>, untraced<int>, latency_ms<map(float)>, delivered<int>, alone<int>, intervals<map(list(float))>]
  GET /api/v1/production result.health: [service<str>, processes<int>, last_report_ns<int|None>, counts<map(int)>,
    stored<int>]
  GET /api/v1/production result.period: [pipeline<object>, since_ms<int>, until_ms<int>, step_ms<int>]
  GET /api/v1/production result.period.pipeline: [service<str>, name<str>, searches<int>, first_ms<int>, last_ms<int>,
    future<int>, first_future_ms<int|None>, version<str|None>]
  GET /api/v1/production result.steps: [start_ms<int|None>, searches<int>, failed<int>, latency_ms<map(float)|None>,
    first_ms<int>, last_ms<int>]
  GET /api/v1/production result.whole: [start_ms<int|None>, searches<int>, failed<int>, latency_ms<map(float)|None>,
    first_ms<int>, last_ms<int>]
  GET /api/v1/replay: [run, trace, db, 'without=[]', 'set=[]', metric, return<ranktrace_replay.Replay>]
  GET /api/v1/runs: [return<object>]
  GET /api/v1/runs result: [runs<list(object)>, unreachable<list(str)>]
  GET /api/v1/runs result.runs: [run<str>, name<str>, db<str>, created_ns<int>, n<int>, failed<int>, metrics<map(float)>]
  GET /api/v1/runs/{run}: [run!, return<ranktrace_evaluation.Evaluation>]
  GET /api/v1/runs/{run}/attribution: [run!, return<ranktrace_replay.Attribution>]
  GET /api/v1/runs/{run}/difficulty: [run!, return<ranktrace_experiments.Difficulty>]
  GET /api/v1/runs/{run}/queries: [run!, q='', cause='', operator='', reason='', key='', value='', sort='worst',
    page=1, return<object>]
  GET /api/v1/runs/{run}/queries result: [total<int>, page<int>, pages<int>, items<list(object)>]
  GET /api/v1/runs/{run}/queries result.items: [query_id<str>, query<str|None>, trace<str|None>, summary<str>, metrics<map(float)>,
    milliseconds<float|None>, error<str|None>, metadata<map(str)>, found<list(str)>, missed<list(object)>]
  GET /api/v1/runs/{run}/queries result.items.missed: [id<str>, cause<str>, operator<str|None>, reason<str>]
  GET /api/v1/runs/{run}/suggestions: [run!, return<ranktrace_replay.Suggestions>]
  GET /api/v1/searches: [db, service, pipeline, version, window='24h', show='newest', q='', page=1, return<object>]
  GET /api/v1/searches result: [traces<list(object)>, db<str|None>, elsewhere<list(object)>, unreachable<list(str)>]
  GET /api/v1/searches result.elsewhere: [db<str|None>, service<str>, name<str>, searches<int>, newest<list(object)>]
  GET /api/v1/searches result.elsewhere.newest: [id<str>, otel_trace_id<str>, service<str>, pipeline<str>, query<str|None>,
    complete<bool>, start_ns<int>, milliseconds<float|None>, error<str|None>, run<str|None>, query_id<str|None>]
  GET /api/v1/searches result.traces: [id<str>, otel_trace_id<str>, service<str>, pipeline<str>, query<str|None>,
    complete<bool>, start_ns<int>, milliseconds<float|None>, error<str|None>, run<str|None>, query_id<str|None>]
  GET /api/v1/services: [db, return<object>]
  GET /api/v1/services result: [services<list(object)>, pipelines<list(object)>]
  GET /api/v1/services result.pipelines: [service<str>, name<str>, searches<int>, first_ms<int>, last_ms<int>, future<int>,
    first_future_ms<int|None>, version<str|None>]
  GET /api/v1/services result.services: [service<str>, processes<int>, last_report_ns<int|None>, counts<map(int)>,
    stored<int>]
  GET /api/v1/sweeps: [return<object>]
  GET /api/v1/sweeps result: [sweeps<list(object)>, unreachable<list(str)>]
  GET /api/v1/sweeps result.sweeps: [sweep<str>, name<str>, db<str>, created_ns<int>, datasets<list(str)>, pipelines<int>]
  GET /api/v1/sweeps/{sweep}: [sweep!, latency_budget_ms, min_gain=0.0, metric, return<ranktrace_experiments.Tradeoffs>]
  GET /api/v1/traces/{trace}: [trace!, db, return<ranktrace_evaluation.Explanation>]
  GET /api/v1/traces/{trace}/candidate: [trace!, doc!, db, return<object>]
  GET /api/v1/traces/{trace}/candidate result: [id<str>, account<str>, cause<str>, grade<float|None>, text<str|None>,
    steps<list(object)>, margin<str|None>, without<str|None>, set<str|None>, chunks<list(str)>, parent<str|None>,
    presence<object|None>]
  GET /api/v1/traces/{trace}/candidate result.presence: [state<str>, sentence<str>, near<list(object)>, trace<str|None>,
    stored_as<str|None>]
  GET /api/v1/traces/{trace}/candidate result.presence.near: [id<str>, difference<str>]
  GET /api/v1/traces/{trace}/candidate result.presence.near.difference is one of: [case, punctuation, zeros, chunk,
    affix, typo, digits]
  GET /api/v1/traces/{trace}/candidate result.presence.state is one of: [indexed, in_corpus, misspelled, not_in_corpus,
    not_indexed, unknown]
  GET /api/v1/traces/{trace}/candidate result.steps: [operator<str>, state<str>, rank<int|None>, score<float|None>,
    size<int|None>]
  GET /api/v1/traces/{trace}/candidate result.steps.state is one of: [returned, recovered, dropped, replaced, absent,
    failed, unknown]
  GET /compare: []
  GET /document: []
  GET /healthz: []
  GET /metrics: [ranktrace_requests_total<counter>, ranktrace_spans_total<counter>, ranktrace_pruned_traces_total<counter>,
    ranktrace_pending_bytes<gauge>, ranktrace_store_bytes<gauge>, ranktrace_traces<gauge>, ranktrace_sdk_health<gauge>,
    ranktrace_finding_share<gauge>, ranktrace_findings_searches<gauge>, ranktrace_findings_sampled_searches<gauge>,
    ranktrace_findings_timestamp_seconds<gauge>]
  GET /openapi.json: []
  GET /production: []
  GET /runs/{run}: []
  GET /runs/{run}/queries: []
  GET /searches: []
  GET /sweeps/{sweep}: []
  GET /traces/{trace}: []
  GET /what-if: []
  HEAD /healthz: []
  HEAD /openapi.json: []
  POST /api/v1/traces/{trace}/judgments: [trace!, db, return<None>]
  POST /api/v1/traces/{trace}/judgments body: [document!, grade!]
  POST /v1/traces: []
json:
  answers --json: [ranktrace_experiments.AnswerScores]
  attribute --json: [run, summary, metric, n, total, base, sampled, operators, assumes, hints, live, condition]
  backup --json: [path, traces, runs]
  baseline --json: [run, name, n, failed, path, bytes]
  compact --json: [merged<int>, written<int>, deleted<int>, waiting<int>, segments<int>, used_bytes<int>]
  compare --json: [verdict, summary, reasons, blocks, baseline, candidate, n, confidence, fixed_suite, checks, metric,
    k, queries, lost, gained, operators, changes, warnings, findings]
  delete --json: [traces, runs, used_bytes, resumed]
  diagnose --json: [summary, n, sampled, findings]
  difficulty predict --json: [trained_on<str>, better<bool>, predictions<list(object)>, warnings<list(str)>]
  difficulty predict --json.predictions: [query_id<str|None>, query<str>, probability<float>, bucket<str>, out_of_fold<bool>]
  difficulty predict --json.predictions.bucket is one of: [easy, medium, hard]
  difficulty train|report --json: [ranktrace_experiments.Difficulty]
  evaluate --json: [run, name, n, failed, unjudged, metrics, intervals, operators, latency_ms, k, relevant, misses,
    failures, warnings, missing, stale, retried, timing_ms, cost_per_1000, model_labelled_by, unlabelled, findings]
  explain --json: [summary, trace, run, query_id, query, error, complete, k, operators, ranking, documents, lost,
    notes]
  explain --live --json: [ranktrace_replay.LiveExplanation]
  export --json: [path, rows]
  health --json: [services]
  import --json: [read, stored, duplicates, rejected, problems, traces]
  init --json: [files]
  integrate apply|revert --json: [summary<str>, files<list(str)>]
  integrate plan --json: [summary<str>, plan<str>, unresolved<list(str)>, pipelines<list(map(object))>, operators<list(map(object))>,
    files<list(str)>, diff<str>, notes<list(str)>]
  integrate verify --json: [ready<bool>, summary<str>, traces<int>, problems<list(str)>, operators<list(object)>,
    untraced<list(str)>, hints<list(object)>, notes<list(str)>, example<str|None>, db<str|None>]
  integrate verify --json.hints: [operator<str>, rule<str>, promise<str>]
  integrate verify --json.operators: [name<str>, kind<str>, connected<int>, offline<map(int)>, offline_reason<str|None>,
    live<bool>, live_reason<str|None>]
  judge --json: [ranktrace_experiments.Judging]
  prune --json: [traces, runs, used_bytes, resumed]
  queries --json: [ranktrace_evaluation.QuerySample]
  replay --json: [run, without, set, summary, n, labels, metric, delta, effects, similarity, latency_delta_ms, cost_delta_per_1000,
    reasons, assumes, hints, live, audit, queries]
  report --json: [run, name, n, failed, unjudged, metrics, intervals, operators, latency_ms, k, relevant, misses,
    failures, warnings, missing, stale, retried, timing_ms, cost_per_1000, model_labelled_by, unlabelled, findings,
    manifest, queries]
  runs --json: [runs]
  runs --json.runs: [run, name, created, n, failed, p50_ms, p95_ms, cost_per_1000, labels, tags, notes, metrics]
  snapshot --json: [documents, hash, changes, review]
  sql --json: [columns, rows, truncated]
  suggest --json: [run, summary, metric, chosen_on, tested_on, tried, suggestions, unconfirmed, open, assumes, live,
    probable, labels]
  sweep --json: [sweep, name, metric, latency_budget_ms, min_gain, verdict, datasets, model_labelled_by, runs, warnings,
    unlabelled]
  traces --json: [total, traces]
  tradeoffs --json: [sweep, name, metric, latency_budget_ms, min_gain, verdict, datasets, model_labelled_by]
  validate --json: [valid, problems, pipelines, datasets]
  validate DATASET --json: [valid<bool>, error_count<int>, warning_count<int>, queries<int|None>, judged_queries<int|None>,
    judgments<int|None>, documents<int|None>, counts<map(int)>, problems<list(object)>]
  validate DATASET --json.problems: [kind<str>, message<str>, severity<str>]
  validate DATASET --json.problems.severity is one of: [error, warning]
mcp:
  attribute: [run, metric, service]
  attribute_live: [callable!, run, metric, service, timeout=1800]
  compare: [baseline!, candidate!, policy]
  diagnose: [run, service, pipeline, version, since, until]
  evaluate: [callable!, dataset, queries, qrels, corpus, columns, grades, split='test', name, metrics, limit, k,
    timeout=1800]
  explain: [run, query, trace, doc, k, corpus]
  explain_live: [callable!, doc!, run, query, trace, k, corpus, timeout=1800]
  integrate_apply: []
  integrate_diff: []
  integrate_plan: [call, queries, force=False, timeout=300]
  integrate_revert: []
  integrate_verify: [call, queries, timeout=300]
  list_runs: []
  list_traces: [service, pipeline, version]
  more: [result!, path!, offset=0, limit=20]
  replay: [run, without, set, metrics, service, version]
  replay_live: [callable!, run, without, set, metrics, service, version, timeout=1800]
  report: [run!, metrics]
  suggest: [run, metric, service]
  suggest_live: [callable!, run, metric, service, timeout=1800]
other:
  environment: [RANKTRACE_BEIR_URL, RANKTRACE_ENDPOINT, RANKTRACE_ID_KEY, RANKTRACE_INGEST_TOKEN, RANKTRACE_OTLP_,
    RANKTRACE_RAY_CPUS, RANKTRACE_RAY_ENV, RANKTRACE_RAY_GPUS, RANKTRACE_READ_TOKEN]
  extras: [cohere, dense, difficulty, dspy, grpc, haystack, hub, integrate, lancedb, langchain, llama-index, llm,
    local-llm, mcp, milvus, openai-agents, pgvector, qdrant, ray, segments, xlsx]
  ranktrace.health() keys: [recorded, sampled_out, delivered, dropped, spooled, rejected_spans, feedback_dropped,
    capture_failures, export_failures, redaction_failures, outside_trace, lanes_mismatched]
  the fixture ranktrace_gate(): [1.baseline!, 2.candidate!, policy=None, db=None, fail_on=None]
python:
  ranktrace.Redaction(): [patterns=(), function=None, id_key=None, drop_query=False, snippets=0, metadata=False,
    answers=False, errors=False, hash_passages=True]
  ranktrace.__version__: []
  ranktrace.annotate(): [version=None, corpus=None, index=None, model=None, metadata=None, return<None>]
  ranktrace.arg(): [1.name!, return<any>]
  ranktrace.configure(): [1.service=None, db=None, endpoint=None, token=None, sample_rate=1.0, keep_errors=False,
    keep_slower_than_ms=None, redact=True, version=None, corpus=None, index=None, model=None, queue_bytes=67108864,
    overflow='drop_newest', spool=None, spool_bytes=1073741824, exit_timeout=3.0, tracer_provider=None, operator_spans=True,
    thread_pools=True, return<None>]
  ranktrace.configure(overflow) is one of: [drop_newest, drop_oldest]
  ranktrace.feedback(): [1.trace_id!, 2.document!, grade=None, return<None>]
  ranktrace.flush(): [1.timeout=10.0, return<bool>]
  ranktrace.health(): [return<map(int)>]
  ranktrace.http.Middleware: []
  ranktrace.http.Middleware(): [1.app!, trust!]
  ranktrace.http.headers(): [return<map(str)>]
  ranktrace.http.instrument(): [1.client!, return<any>]
  ranktrace.last_search(): [return<ranktrace.testing.Search>]
  ranktrace.operator(): [1.kind!, name=None, rule=None, candidates=None, inputs=None, bypass=None, required=False,
    side_effects=False, cost=0.0, cost_per_candidate=0.0, return<Callable>]
  ranktrace.operator(kind) is one of: [rewrite, retrieve, fuse, filter, rerank, expand, route, select, generate]
  ranktrace.ops: []
  ranktrace.ops.dedupe(): [name='dedupe', return<Callable>]
  ranktrace.ops.keep(): [1.predicate!, name='keep', required=False, return<Callable>]
  ranktrace.ops.rescore(): [1.scorer!, 2.k=None, ascending=False, name='rescore', cost=0.0, cost_per_candidate=0.0,
    return<Callable>]
  ranktrace.ops.rrf(): [1.k=None, constant=60, weights=None, first_rank=1, ties='first_seen', name='rrf', return<Callable>]
  ranktrace.ops.rrf(ties) is one of: [first_seen, id, id_descending, numeric_id, any]
  ranktrace.ops.threshold(): [1.minimum=None, 2.maximum=None, name='threshold', return<Callable>]
  ranktrace.ops.top_k(): [1.k=10, name='top_k', return<Callable>]
  ranktrace.ops.weighted(): [1.weights=None, k=None, normalize='minmax', ties='first_seen', name='weighted', return<Callable>]
  ranktrace.ops.weighted(normalize) is one of: [minmax, max, zscore, minmax_distance, dbsf, dbsf_llama_index, dbsf_haystack,
    cosine, atan, atan_signed, atan_distance]
  ranktrace.ops.weighted(ties) is one of: [first_seen, id, id_descending, numeric_id, any]
  ranktrace.pipeline(): [1.function=None, name=None, candidates=None, return<any>]
  ranktrace.rules: []
  ranktrace.rules.Boost(): [mode='multiply', limit=None]
  ranktrace.rules.Boost(mode) is one of: [multiply, add]
  ranktrace.rules.Budget(): [1.overflow='stop', 2.limit=None]
  ranktrace.rules.Budget(overflow) is one of: [stop, skip]
  ranktrace.rules.Dedupe(): [1.limit=None]
  ranktrace.rules.Page(): [1.limit!, 2.offset!]
  ranktrace.rules.PerParent(): [1.cap=1, 2.limit=None, separator=None]
  ranktrace.rules.Pointwise(): [1.limit=None, ascending=False]
  ranktrace.rules.Predicate(): [1.limit=None]
  ranktrace.rules.Prefix(): [1.limit=rt.arg('k')]
  ranktrace.rules.RRF(): [constant=60, limit=None, weights=None, first_rank=1, ties='first_seen', scaled=False,
    weighting='share', float32=False]
  ranktrace.rules.RRF(ties) is one of: [first_seen, id, id_descending, numeric_id, any]
  ranktrace.rules.RRF(weighting) is one of: [share, rank]
  ranktrace.rules.Rule(): []
  ranktrace.rules.Threshold(): [1.minimum=None, 2.maximum=None, inclusive=True]
  ranktrace.rules.TopK(): [1.limit!]
  ranktrace.rules.Weighted(): [weights=None, limit=None, normalize=None, ties='first_seen', combine='sum', weigh_alone=True,
    float32=False]
  ranktrace.rules.Weighted(combine) is one of: [sum, max]
  ranktrace.rules.Weighted(normalize) is one of: [minmax, max, zscore, minmax_distance, dbsf, dbsf_llama_index,
    dbsf_haystack, cosine, atan, atan_signed, atan_distance]
  ranktrace.rules.Weighted(ties) is one of: [first_seen, id, id_descending, numeric_id, any]
  ranktrace.step(): [1.kind!, name=None, inputs=(), query=None, arguments=None, rule=None, candidates=None, required=False,
    side_effects=False, cost=0.0, cost_per_candidate=0.0, return<object>]
  ranktrace.step() result: []
  ranktrace.step() result.output(): [1.value!, return<any>]
  ranktrace.step(kind) is one of: [rewrite, retrieve, fuse, filter, rerank, expand, route, select, generate]
  ranktrace.testing.Operator: [kind<str>, output<list(str)|None>, scores<list(float|None)|None>, dropped<list(str)|None>,
    text<str|None>, error<str|None>]
  ranktrace.testing.Search: [id<str>, pipeline<str>, query<str|None>, ranking<list(str)|None>, operators<map(ranktrace.testing.Operator)>,
    complete<bool>, error<str|None>, feedback<map(float)>]
  ranktrace.testing.capture(): [return<yields(list(ranktrace.testing.Search))>]
  ranktrace.trace(): [1.name!, query=None, arguments=None, metadata=None, candidates=None, return<object>]
  ranktrace.trace() result: []
  ranktrace.trace() result.output(): [1.value!, return<any>]
  ranktrace.trace_id(): [return<str|None>]
  ranktrace_evaluation.Comparison: [verdict<str>, summary<str>, reasons<list(str)>, blocks<list(str)>, baseline<object>,
    candidate<object>, n<int>, confidence<float>, fixed_suite<bool>, checks<list(object)>, metric<str>, k<int>,
    queries<list(object)>, lost<list(object)>, gained<int>, operators<list(object)>, changes<list(object)>, warnings<list(str)>,
    findings<list(ranktrace_evaluation.Finding)>]
  ranktrace_evaluation.Comparison.baseline: [run<str>, name<str>, n<int>, failed<int>, path<str|None>]
  ranktrace_evaluation.Comparison.candidate: [run<str>, name<str>, n<int>, failed<int>, path<str|None>]
  ranktrace_evaluation.Comparison.changes: [what<str>, baseline<str|None>, candidate<str|None>]
  ranktrace_evaluation.Comparison.checks: [name<str>, metric<str>, limit<str>, verdict<str>, reason<str>, n<int>,
    baseline<float|None>, candidate<float|None>, delta<float|None>, interval<list(float|None)|None>, interval_of<str>,
    wins<int|None>, losses<int|None>, ties<int|None>, judged<list(float)|None>, p_within<float|None>, p_beyond<float|None>,
    queries_to_settle<int|None>]
  ranktrace_evaluation.Comparison.checks.interval_of is one of: [delta, candidate, increase]
  ranktrace_evaluation.Comparison.checks.verdict is one of: [PASS, FAIL, HOLD, BLOCK]
  ranktrace_evaluation.Comparison.lost: [reason<str>, cause<str>, operator<str|None>, origin<str|None>, count<int>,
    documents<list(object)>]
  ranktrace_evaluation.Comparison.lost.documents: [query_id<str>, id<str>, baseline_rank<int>, account<str>]
  ranktrace_evaluation.Comparison.operators: [name<str>, kind<str>, value<list(float|None)>, recall<list(float|None)>,
    candidates<list(float|None)>]
  ranktrace_evaluation.Comparison.queries: [query_id<str>, query<str|None>, baseline<map(float)>, candidate<map(float)>,
    baseline_trace<str|None>, candidate_trace<str|None>, error<str|None>]
  ranktrace_evaluation.Comparison.verdict is one of: [PASS, FAIL, HOLD, BLOCK]
  ranktrace_evaluation.Evaluation: [run<str>, name<str>, n<int>, failed<int>, unjudged<int>, metrics<map(float)>,
    intervals<map(list(float))>, operators<list(object)>, latency_ms<map(float)>, k<int>, relevant<int>, misses<list(object)>,
    failures<list(object)>, warnings<list(str)>, missing<list(str)>, stale<list(object)>, retried<int>, timing_ms<map(map(float))>,
    cost_per_1000<float|None>, model_labelled_by<str|None>, workers<int|None>, unlabelled<int>, findings<list(ranktrace_evaluation.Finding)>,
    below_k<int>, reasons<list(list(str))>]
  ranktrace_evaluation.Evaluation.failures: [query_id<str>, error<str>]
  ranktrace_evaluation.Evaluation.misses: [reason<str>, cause<str>, count<int>, example<str>, diagnosis<str>, faulty<str|None>]
  ranktrace_evaluation.Evaluation.operators: [name<str>, kind<str>, n<int>, metrics<map(float)>, recall<float|None>,
    candidates<float|None>, lost<int>, latency_ms<map(float)>, cost_per_1000<float|None>, failed<int>, unknown<int>,
    did<str|None>]
  ranktrace_evaluation.Evaluation.stale: [query_id<str>, doc_id<str>, change<str>]
  ranktrace_evaluation.Evaluation.stale.change is one of: [deleted, edited]
  ranktrace_evaluation.Explanation: [summary<str>, trace<str|None>, run<str|None>, query_id<str|None>, query<str|None>,
    error<str|None>, complete<bool>, k<int>, operators<list(object)>, ranking<list(object)>, documents<list(object)>,
    lost<list(object)>, notes<list(str)>]
  ranktrace_evaluation.Explanation.documents: [id<str>, cause<str>, operator<str|None>, rank<int|None>, at<str|None>,
    diagnosis<str|None>, by<str|None>, grade<float|None>, account<str>, margin<object|None>, presence<object|None>]
  ranktrace_evaluation.Explanation.documents.cause is one of: [delivered, below_k, dropped, replaced, never_retrieved,
    not_in_corpus, ignored, uncredited, error, unknown]
  ranktrace_evaluation.Explanation.documents.diagnosis is one of: [not_in_corpus, deleted_evidence, edited_evidence,
    never_retrieved, index_incomplete, one_lane, cut_by_fusion, filtered, demoted, cut, below_k, ignored, uncredited,
    error, unknown]
  ranktrace_evaluation.Explanation.documents.margin: [places<int|None>, score<float|None>, evidence<str>, sentence<str>]
  ranktrace_evaluation.Explanation.documents.margin.evidence is one of: [recorded, rule, order]
  ranktrace_evaluation.Explanation.documents.presence: [state<str>, sentence<str>, near<list(object)>, trace<str|None>,
    stored_as<str|None>]
  ranktrace_evaluation.Explanation.documents.presence.near: [id<str>, difference<str>]
  ranktrace_evaluation.Explanation.documents.presence.near.difference is one of: [case, punctuation, zeros, chunk,
    affix, typo, digits]
  ranktrace_evaluation.Explanation.documents.presence.state is one of: [indexed, in_corpus, misspelled, not_in_corpus,
    not_indexed, unknown]
  ranktrace_evaluation.Explanation.lost: [id<str>, cause<str>, operator<str|None>, rank<int|None>, at<str|None>,
    diagnosis<str|None>, by<str|None>, grade<float|None>, account<str>, margin<object|None>, presence<object|None>]
  ranktrace_evaluation.Explanation.lost.cause is one of: [delivered, below_k, dropped, replaced, never_retrieved,
    not_in_corpus, ignored, uncredited, error, unknown]
  ranktrace_evaluation.Explanation.lost.diagnosis is one of: [not_in_corpus, deleted_evidence, edited_evidence,
    never_retrieved, index_incomplete, one_lane, cut_by_fusion, filtered, demoted, cut, below_k, ignored, uncredited,
    error, unknown]
  ranktrace_evaluation.Explanation.lost.margin: [places<int|None>, score<float|None>, evidence<str>, sentence<str>]
  ranktrace_evaluation.Explanation.lost.margin.evidence is one of: [recorded, rule, order]
  ranktrace_evaluation.Explanation.lost.presence: [state<str>, sentence<str>, near<list(object)>, trace<str|None>,
    stored_as<str|None>]
  ranktrace_evaluation.Explanation.lost.presence.near: [id<str>, difference<str>]
  ranktrace_evaluation.Explanation.lost.presence.near.difference is one of: [case, punctuation, zeros, chunk, affix,
    typo, digits]
  ranktrace_evaluation.Explanation.lost.presence.state is one of: [indexed, in_corpus, misspelled, not_in_corpus,
    not_indexed, unknown]
  ranktrace_evaluation.Explanation.operators: [name<str>, kind<str>, label<str>, parent<str|None>, complete<bool>,
    error<str|None>, milliseconds<float|None>, inputs<list(object)>, output<list(object)>, size<int|None>, text<str|None>,
    present<map(int)>, dropped<map(int)>, recovered<list(str)>, unknown<list(str)>, did<str|None>]
  ranktrace_evaluation.Explanation.operators.inputs: [operator<str|None>, size<int|None>, alternatives<list(str)>]
  ranktrace_evaluation.Explanation.operators.output: [rank<int>, id<str>, score<float|None>]
  ranktrace_evaluation.Explanation.ranking: [rank<int>, id<str>, score<float|None>]
  ranktrace_evaluation.Finding: [check<str>, severity<str>, operator<str|None>, summary<str>, searches<int>, share<float>,
    traces<list(str)>, since<str|None>, version<str|None>, revision<str|None>, interval<list(float)|None>, service<str>,
    pipeline<str>, accepted<bool>, acceptance<object>]
  ranktrace_evaluation.Finding.acceptance: [pipeline<any>, check<any>, operator<any>, name<str>]
  ranktrace_evaluation.Finding.severity is one of: [fault, change, notice]
  ranktrace_evaluation.Findings: [summary<str>, n<int>, sampled<int>, findings<list(ranktrace_evaluation.Finding)>,
    workers<int|None>, faults<list(ranktrace_evaluation.Finding)>]
  ranktrace_evaluation.InputError: [ValueError]
  ranktrace_evaluation.QuerySample: [summary<str>, file<str>, n<int>, distinct<int>, searches<int>, redacted<int>,
    without_text<int>]
  ranktrace_evaluation.Report: [manifest<object>, evaluation<ranktrace_evaluation.Evaluation>, summary<str>, queries<Table>,
    operators<Table>, misses<Table>, rankings<Table>]
  ranktrace_evaluation.Report.manifest: [ranktrace<str>, source<str>, target<str>, k<int|None>, metrics<list(str)>,
    files<map(str)>, limit<int|None>, label_hash<str|None>, query_hash<str|None>, corpus_hash<str|None>, options<object>,
    chunks<str|None>, model_labels<object|None>, unlabelled<int>, revisions<map(list(str))>, pipeline<list(object)>,
    execution<object>, dependencies<map(str)>, platform<map(str)>, git<object|None>, seed<int|None>, tags<list(str)>,
    notes<str|None>, missing<list(str)>, stale<list(object)>, unverified<int>, pending<int>, index_incomplete<bool>,
    n<int>, failed<int>, unjudged<int>, scores<map(float)>, latency_ms<map(float)>, cost_per_1000<float|None>, warnings<list(str)>]
  ranktrace_evaluation.Report.manifest.chunks is one of: [by_parent, by_id]
  ranktrace_evaluation.Report.manifest.execution: [concurrency<int>, timeout<float|None>, retries<int>, warmup<int>,
    resumed<int>, workers<int>]
  ranktrace_evaluation.Report.manifest.git: [commit<str|None>, branch<str|None>, dirty<bool>]
  ranktrace_evaluation.Report.manifest.model_labels: [model<str>, copy_of<str>, pooled<list(str)>, depth<int>, only_unjudged<bool>,
    prompt_hash<str>, caution<str>]
  ranktrace_evaluation.Report.manifest.options: [match_on<str|None>, match_pattern<str|None>, exclude_query_id<bool>,
    approved_only<bool>, excluded_ids<str|None>]
  ranktrace_evaluation.Report.manifest.pipeline: [name<str>, kind<str>, inputs<list(str)>, parameters<map(any)>,
    varying<list(str)>, rule<map(any)|None>, cost<float>, cost_per_candidate<float>]
  ranktrace_evaluation.Report.manifest.source is one of: [callable, http, trec_run]
  ranktrace_evaluation.Report.manifest.stale: [query_id<str>, doc_id<str>, change<str>]
  ranktrace_evaluation.Report.manifest.stale.change is one of: [deleted, edited]
  ranktrace_evaluation.Report.to_csv(): [return<str>]
  ranktrace_evaluation.Report.to_markdown(): [return<str>]
  ranktrace_evaluation.Report.to_trec(): [return<str>]
  ranktrace_evaluation.Snapshot: [documents<map(str)>, hash<str>]
  ranktrace_evaluation.Snapshot.changes_since(): [1.earlier!, return<object>]
  ranktrace_evaluation.Snapshot.changes_since() result: [added<list(str)>, deleted<list(str)>, edited<list(str)>,
    moved<map(str)>]
  ranktrace_evaluation.Snapshot.pin(): [1.qrels!, 2.path!, columns=None, grades=None, return<None>]
  ranktrace_evaluation.Snapshot.review(): [1.qrels!, columns=None, grades=None, return<object>]
  ranktrace_evaluation.Snapshot.review() result: [judgments<int>, unpinned<int>, pending<int>, stale<list(object)>]
  ranktrace_evaluation.Snapshot.review() result.stale: [query_id<str>, doc_id<str>, change<str>]
  ranktrace_evaluation.Snapshot.review() result.stale.change is one of: [deleted, edited]
  ranktrace_evaluation.Snapshot.save(): [1.path!, return<None>]
  ranktrace_evaluation.compare(): [1.baseline!, 2.candidate!, policy=None, db=None, return<ranktrace_evaluation.Comparison>]
  ranktrace_evaluation.diagnose(): [1.run=None, service=None, pipeline=None, version=None, since=None, until=None,
    accept=(), unaccept=(), ray=None, db=None, return<ranktrace_evaluation.Findings>]
  ranktrace_evaluation.evaluate(): [1.target=None, dataset=None, split='test', queries=None, qrels=None, corpus=None,
    columns=None, grades=None, limit=None, trec_run=None, store=True, metrics=None, match_on=None, match_pattern=None,
    exclude_query_id=False, approved_only=False, include_unjudged=False, k=None, concurrency=1, timeout=None, retries=0,
    warmup=0, seed=None, resume=False, ray=None, headers=None, fields=None, name=None, tags=(), notes=None, revisions=None,
    index_incomplete=False, cost_per_query=None, db=None, progress=None, return<ranktrace_evaluation.Evaluation>]
  ranktrace_evaluation.explain(): [1.run=None, 2.query=None, trace=None, doc=None, k=None, corpus=None, db=None,
    return<ranktrace_evaluation.Explanation>]
  ranktrace_evaluation.export_queries(): [1.file!, service=None, pipeline=None, version=None, since=None, until=None,
    limit=200, seed=0, db=None, return<ranktrace_evaluation.QuerySample>]
  ranktrace_evaluation.list_runs(): [1.runs=(), metrics=None, tags=(), limit=None, db=None, return<Table>]
  ranktrace_evaluation.on_this_loop(): [1.function!, '*args', '**kwargs', return<any>]
  ranktrace_evaluation.report(): [1.run!, metrics=None, db=None, return<ranktrace_evaluation.Report>]
  ranktrace_evaluation.save_baseline(): [1.run!, 2.path!, db=None, return<object>]
  ranktrace_evaluation.save_baseline() result: [run<str>, name<str>, n<int>, failed<int>, path<str>, bytes<int>]
  ranktrace_evaluation.score(): [1.run!, 2.metrics=None, db=None, return<ranktrace_evaluation.Evaluation>]
  ranktrace_evaluation.snapshot(): [1.corpus!, columns=None, return<ranktrace_evaluation.Snapshot>]
  ranktrace_experiments.Answer: [query_id<str>, query<str|None>, text<str>, references<list(str)>, context<list(str)|None>,
    metadata<map(any)>]
  ranktrace_experiments.AnswerScores: [runs<list(object)>, usage<ranktrace_integrations.language_models.Usage>,
    warnings<list(str)>]
  ranktrace_experiments.AnswerScores.runs: [run<str>, name<str>, n<int>, failed<int>, metrics<map(object)>, input_tokens<float|None>,
    output_tokens<float|None>, cost_per_1000<float|None>, queries<list(object)>]
  ranktrace_experiments.AnswerScores.runs.metrics: [mean<float|None>, interval<list(float)|None>, n<int>, bounds<list(float)>,
    unscored<map(int)>, model_labelled_by<str|None>]
  ranktrace_experiments.AnswerScores.runs.queries: [query_id<str>, answer<str|None>, error<str|None>, scores<map(float|None)>]
  ranktrace_experiments.Answering(): [type='generate', cost=0.0, model!, prompt=str, base_url=None, api_key_env=None,
    max_tokens=None, temperature=0.0, input_price=None, output_price=None, timeout=120.0, retries=5, depth=10]
  ranktrace_experiments.BM25(): [type='bm25', k=100, cost=0.0, fields='title_and_text', library='bm25s', language='english',
    stem=True, k1=1.5, b=0.75]
  ranktrace_experiments.BM25(fields) is one of: [title_and_text, text, title]
  ranktrace_experiments.BM25(language) is one of: [english, dutch, french, german, italian, norwegian, portuguese,
    russian, spanish, swedish]
  ranktrace_experiments.BM25(library) is one of: [bm25s, rank-bm25]
  ranktrace_experiments.Chunk(): [type='chunk', size=200, overlap=0]
  ranktrace_experiments.Cohere(): [type='cohere', depth=None, k=None, cost=0.0, cost_per_candidate=0.0, model!,
    'base_url=''https://api.cohere.com''', api_key_env=None, fields='title_and_text', max_tokens_per_doc=4096, price=0.0,
    retries=6]
  ranktrace_experiments.Cohere(fields) is one of: [title_and_text, text, title]
  ranktrace_experiments.CrossEncoder(): [type='cross_encoder', depth=None, k=None, cost=0.0, cost_per_candidate=0.0,
    model='cross-encoder/ms-marco-MiniLM-L6-v2', revision=None, device=None, max_length=None, batch_size=None, fields='title_and_text']
  ranktrace_experiments.CrossEncoder(fields) is one of: [title_and_text, text, title]
  ranktrace_experiments.Dense(): [type='dense', k=100, cost=0.0, fields='title_and_text', model='sentence-transformers/all-MiniLM-L6-v2',
    revision=None, device=None, max_length=None, batch_size=None, query_prefix=None, passage_prefix=None, index='flat',
    m=32, ef_construction=200, ef_search=128]
  ranktrace_experiments.Dense(fields) is one of: [title_and_text, text, title]
  ranktrace_experiments.Dense(index) is one of: [flat, hnsw]
  ranktrace_experiments.Difficulty: [run<str>, trained_on<str>, summary<str>, metric<str>, below<float>, validation<object>,
    harder_words<list(str)>, easier_words<list(str)>, k<int>, buckets<list(object)>, warnings<list(str)>]
  ranktrace_experiments.Difficulty.buckets: [bucket<str>, n<int>, recall<float>, interval<list(float)>]
  ranktrace_experiments.Difficulty.buckets.bucket is one of: [easy, medium, hard]
  ranktrace_experiments.Difficulty.validation: [n<int>, hard<int>, left_out<int>, folds<int>, accuracy<float>, base_accuracy<float>,
    brier<float>, base_brier<float>, p<float>, better<bool>, importances<list(object)>]
  ranktrace_experiments.Difficulty.validation.importances: [feature<str>, importance<float>, direction<str|None>]
  ranktrace_experiments.Difficulty.validation.importances.direction is one of: [harder, easier]
  ranktrace_experiments.Endpoint(): [type='http', k=100, cost=0.0, url=None, url_env=None, api_key_env=None, 'headers_env={}',
    'fields={}', timeout=30.0, retries=2]
  ranktrace_experiments.GeneratorFactory(): [type='factory_generate', cost=0.0, factory!, 'options={}', cache=False]
  ranktrace_experiments.HyDE(): [type='hyde', cost=0.0, model!, prompt=str, base_url=None, api_key_env=None, max_tokens=None,
    temperature=0.0, input_price=None, output_price=None, timeout=120.0, retries=5, keep_query=False]
  ranktrace_experiments.Intent(): [type='intent', cost=0.0, model!, prompt=str, base_url=None, api_key_env=None,
    max_tokens=None, temperature=0.0, input_price=None, output_price=None, timeout=120.0, retries=5]
  ranktrace_experiments.Judging: [summary<str>, model_labelled_by<str>, depth<int>, only_unjudged<bool>, labelled<int>,
    unjudged<int>, agreement<object|None>, runs<list(object)>, usage<ranktrace_integrations.language_models.Usage>,
    labels<list(object)>, warnings<list(str)>, sweep<str|None>, qrels<str|None>]
  ranktrace_experiments.Judging.agreement: [n<int>, accuracy<float>, kappa<float|None>, both_relevant<int>, human_only<int>,
    model_only<int>, neither<int>]
  ranktrace_experiments.Judging.labels: [query_id<str>, doc_id<str>, model_grade<int|None>, human_grade<float|None>]
  ranktrace_experiments.Judging.runs: [run<str>, name<str>, copy_of<str>, n<int>, metrics<map(float)>, intervals<map(list(float))>,
    human_metrics<map(float)>]
  ranktrace_experiments.LangChain(): [type='langchain', k=100, cost=0.0, factory!, 'options={}', cache=False, id_field=None]
  ranktrace_experiments.LlamaIndex(): [type='llama_index', k=100, cost=0.0, factory!, 'options={}', cache=False,
    id_field=None]
  ranktrace_experiments.PgVector(): [type='pgvector', k=100, cost=0.0, encoder=Dense, embed=None, dsn_env!, table=None,
    id_column='id', vector_column='embedding', distance='cosine', index='flat', ef_search=100, probes=10]
  ranktrace_experiments.PgVector(distance) is one of: [cosine, dot, euclidean]
  ranktrace_experiments.PgVector(index) is one of: [flat, hnsw]
  ranktrace_experiments.Qdrant(): [type='qdrant', k=100, cost=0.0, encoder=Dense, embed=None, url=None, path=None,
    api_key_env=None, collection=None, id_field=None, vector_name=None]
  ranktrace_experiments.RRF(): [type='rrf', k=100, weights=None, constant=60.0]
  ranktrace_experiments.RerankerFactory(): [type='factory_rerank', depth=None, k=None, cost=0.0, cost_per_candidate=0.0,
    factory!, 'options={}', cache=False]
  ranktrace_experiments.Rescore(): [type='rescore', depth=None, k=None, cost=0.0, cost_per_candidate=0.0, retriever!]
  ranktrace_experiments.RetrieverFactory(): [type='factory', k=100, cost=0.0, factory!, 'options={}', cache=False]
  ranktrace_experiments.RewriterFactory(): [type='factory_rewrite', cost=0.0, factory!, 'options={}', cache=False]
  ranktrace_experiments.Sparse(): [type='sparse', k=100, cost=0.0, fields='title_and_text', model!, revision=None,
    device=None, max_length=None, batch_size=None, query_prefix=None, passage_prefix=None, max_terms=None]
  ranktrace_experiments.Sparse(fields) is one of: [title_and_text, text, title]
  ranktrace_experiments.Spelling(): [type='spelling', cost=0.0, model!, prompt=str, base_url=None, api_key_env=None,
    max_tokens=None, temperature=0.0, input_price=None, output_price=None, timeout=120.0, retries=5]
  ranktrace_experiments.SweepResult: [sweep<str>, name<str>, runs<list(object)>, warnings<list(str)>, unlabelled<int>,
    workers<int|None>]
  ranktrace_experiments.SweepResult.runs: [run<str>, name<str>, dataset<str>, label<str>, n<int>, failed<int>, metrics<map(float)>,
    intervals<map(list(float))>, latency_ms<map(float)>, latency<str>, cached_calls<int>, cost_per_1000<float|None>]
  ranktrace_experiments.TopK(): [type='top_k', k=10]
  ranktrace_experiments.Tradeoffs: [sweep<str>, name<str>, metric<str>, latency_budget_ms<float|None>, min_gain<float>,
    verdict<str>, datasets<list(object)>, model_labelled_by<str|None>]
  ranktrace_experiments.Tradeoffs.datasets: [dataset<str>, verdict<str>, choice<str|None>, rival<str|None>, pipelines<list(object)>,
    effects<list(object)>, warnings<list(str)>]
  ranktrace_experiments.Tradeoffs.datasets.effects: [stage<str>, change<str>, added<bool>, before<str>, after<str>,
    n<int>, wins<int>, losses<int>, ties<int>, delta<float>, interval<list(float)>, p<float>, p_adjusted<float>,
    p95_delta_ms<float|None>, cost_delta_per_1000<float|None>, finding<str>]
  ranktrace_experiments.Tradeoffs.datasets.effects.finding is one of: [gain, small gain, loss, not shown, no change]
  ranktrace_experiments.Tradeoffs.datasets.pipelines: [run<str>, label<str>, stages<list(str)>, n<int>, failed<int>,
    metrics<map(float)>, interval<list(float)>, latency_ms<map(float)>, latency<str>, cost_per_1000<float|None>,
    standing<str>, behind<str|None>, within_budget<bool|None>]
  ranktrace_experiments.Tradeoffs.datasets.pipelines.latency is one of: [measured, carried, unmeasured]
  ranktrace_experiments.Tradeoffs.datasets.pipelines.standing is one of: [frontier, undecided, dominated, unplaced]
  ranktrace_experiments.Tradeoffs.effects_to_csv(): [return<str>]
  ranktrace_experiments.Tradeoffs.to_csv(): [return<str>]
  ranktrace_experiments.Weighted(): [type='weighted', k=100, weights=None, normalize='minmax']
  ranktrace_experiments.Weighted(normalize) is one of: [minmax, max, zscore]
  ranktrace_experiments.build_pipeline(): [1.steps!, 2.stages!, corpus=None, return<Callable>]
  ranktrace_experiments.difficulty_report(): [1.run!, db=None, return<ranktrace_experiments.Difficulty>]
  ranktrace_experiments.judge(): [1.runs!, 2.model!, dataset=None, split='test', queries=None, corpus=None, columns=None,
    depth=10, only_unjudged=False, prompt=None, metrics=None, save_qrels=None, concurrency=4, db=None, progress=None,
    return<ranktrace_experiments.Judging>]
  ranktrace_experiments.predict_difficulty(): [1.run!, 2.queries=None, db=None, return<object>]
  ranktrace_experiments.predict_difficulty() result: [trained_on<str>, better<bool>, predictions<list(object)>,
    warnings<list(str)>]
  ranktrace_experiments.predict_difficulty() result.predictions: [query_id<str|None>, query<str>, probability<float>,
    bucket<str>, out_of_fold<bool>]
  ranktrace_experiments.predict_difficulty() result.predictions.bucket is one of: [easy, medium, hard]
  ranktrace_experiments.score_answers(): [1.runs!, 2.metrics=None, model=None, dataset=None, split='test', queries=None,
    corpus=None, columns=None, concurrency=4, db=None, progress=None, return<ranktrace_experiments.AnswerScores>]
  ranktrace_experiments.sweep(): [1.config!, dataset=None, cache=True, resume=False, ray=None, db=None, progress=None,
    return<ranktrace_experiments.SweepResult>]
  ranktrace_experiments.train_difficulty(): [1.run!, metric=None, below=0.5, db=None, return<ranktrace_experiments.Difficulty>]
  ranktrace_experiments.weigh(): [1.sweep!, metric=None, latency_budget_ms=None, min_gain=0.0, db=None, return<ranktrace_experiments.Tradeoffs>]
  ranktrace_integrations.dspy.instrument(): [retrieval_tools=None, return<None>]
  ranktrace_integrations.dspy.uninstrument(): [return<None>]
  ranktrace_integrations.engines.hybrid_search(): [1.engine!, 2.request!, lanes!, depth!, fusion!, limit!, share=0.0,
    candidates=None, return<any>]
  ranktrace_integrations.haystack.instrument(): [rules=None, required=(), return<None>]
  ranktrace_integrations.haystack.uninstrument(): [return<None>]
  ranktrace_integrations.lancedb.instrument(): [id_field=None, return<None>]
  ranktrace_integrations.lancedb.uninstrument(): [return<None>]
  ranktrace_integrations.langchain.instrument(): [rules=None, required=(), return<None>]
  ranktrace_integrations.langchain.uninstrument(): [return<None>]
  ranktrace_integrations.language_models.CallError: [Exception]
  ranktrace_integrations.language_models.LanguageModel: []
  ranktrace_integrations.language_models.LanguageModel(): [1.model!, base_url=None, api_key_env=None, max_tokens=None,
    temperature=0.0, input_price=None, output_price=None, timeout=120.0, retries=5, cache=True]
  ranktrace_integrations.language_models.LanguageModel.ask(): [1.prompt!, system=None, cache=None, return<ranktrace_integrations.language_models.Reply>]
  ranktrace_integrations.language_models.LanguageModel.load(): [return<Callable>]
  ranktrace_integrations.language_models.Reply: [text<str>, input_tokens<int|None>, output_tokens<int|None>, cost<float|None>,
    truncated<bool>, cached<bool>]
  ranktrace_integrations.language_models.Usage: [replies<int>, cached<int>, input_tokens<int|None>, output_tokens<int|None>,
    cost<float|None>]
  ranktrace_integrations.language_models.Usage.of(): [1.replies!, return<ranktrace_integrations.language_models.Usage>]
  ranktrace_integrations.llama_index.instrument(): [rules=None, required=(), return<None>]
  ranktrace_integrations.llama_index.uninstrument(): [return<None>]
  ranktrace_integrations.milvus.instrument(): [share=0.0, id_field=None, return<None>]
  ranktrace_integrations.milvus.uninstrument(): [return<None>]
  ranktrace_integrations.openai_agents.instrument(): [retrieval_tools=None, return<None>]
  ranktrace_integrations.openai_agents.uninstrument(): [return<None>]
  ranktrace_integrations.qdrant.instrument(): [share=0.0, id_field=None, return<None>]
  ranktrace_integrations.qdrant.uninstrument(): [return<None>]
  ranktrace_replay.Attribution: [run<str|None>, summary<str>, metric<str>, n<int>, total<float>, base<float|None>,
    sampled<bool>, operators<list(object)>, assumes<list(str)>, hints<list(object)>, live<object|None>, condition<str|None>,
    workers<int|None>]
  ranktrace_replay.Attribution.hints: [operator<str>, rule<str>, promise<str>]
  ranktrace_replay.Attribution.live: [searches<int>, resumed<int>, calls<int>, calls_saved<int>, scores_saved<int>,
    drifted<int>, drift_at<map(int)>, withdrawn<list(str)>, not_reused<list(str)>]
  ranktrace_replay.Attribution.operators: [name<str>, kind<str>, label<str>, labels<map(int)>, delta<float|None>,
    effect<object>, p_adjusted<float>, significant<bool>, shapley<object|None>, milliseconds<float>, cost_per_1000<float>,
    slices<list(object)>, reason<str|None>]
  ranktrace_replay.Attribution.operators.effect: [metric<str>, n<int>, before<float>, after<float|None>, low<float>,
    high<float>, delta<float|None>, delta_low<float>, delta_high<float>, interval<list(float)>, p<float>, wins<int>,
    losses<int>, ties<int>]
  ranktrace_replay.Attribution.operators.label is one of: [exact, bounded, inferred, observed, not_replayable]
  ranktrace_replay.Attribution.operators.shapley: [value<float|None>, low<float>, high<float>, error<float>, inferred<bool>]
  ranktrace_replay.Attribution.operators.slices: [key<str>, value<str>, effect<object>, p_adjusted<float>]
  ranktrace_replay.Attribution.operators.slices.effect: [metric<str>, n<int>, before<float>, after<float|None>,
    low<float>, high<float>, delta<float|None>, delta_low<float>, delta_high<float>, interval<list(float)>, p<float>,
    wins<int>, losses<int>, ties<int>]
  ranktrace_replay.Code(): [callable=None, queries=None, columns=None, generate=False, restart=False]
  ranktrace_replay.LiveExplanation: [summary<str>, trace<str|None>, run<str|None>, query_id<str|None>, query<str|None>,
    error<str|None>, complete<bool>, k<int>, operators<list(object)>, ranking<list(object)>, documents<list(object)>,
    lost<list(object)>, notes<list(str)>, probe<list(object)>, remedy<object|None>]
  ranktrace_replay.LiveExplanation.documents: [id<str>, cause<str>, operator<str|None>, rank<int|None>, at<str|None>,
    diagnosis<str|None>, by<str|None>, grade<float|None>, account<str>, margin<object|None>, presence<object|None>]
  ranktrace_replay.LiveExplanation.documents.cause is one of: [delivered, below_k, dropped, replaced, never_retrieved,
    not_in_corpus, ignored, uncredited, error, unknown]
  ranktrace_replay.LiveExplanation.documents.diagnosis is one of: [not_in_corpus, deleted_evidence, edited_evidence,
    never_retrieved, index_incomplete, one_lane, cut_by_fusion, filtered, demoted, cut, below_k, ignored, uncredited,
    error, unknown]
  ranktrace_replay.LiveExplanation.documents.margin: [places<int|None>, score<float|None>, evidence<str>, sentence<str>]
  ranktrace_replay.LiveExplanation.documents.margin.evidence is one of: [recorded, rule, order]
  ranktrace_replay.LiveExplanation.documents.presence: [state<str>, sentence<str>, near<list(object)>, trace<str|None>,
    stored_as<str|None>]
  ranktrace_replay.LiveExplanation.documents.presence.near: [id<str>, difference<str>]
  ranktrace_replay.LiveExplanation.documents.presence.near.difference is one of: [case, punctuation, zeros, chunk,
    affix, typo, digits]
  ranktrace_replay.LiveExplanation.documents.presence.state is one of: [indexed, in_corpus, misspelled, not_in_corpus,
    not_indexed, unknown]
  ranktrace_replay.LiveExplanation.lost: [id<str>, cause<str>, operator<str|None>, rank<int|None>, at<str|None>,
    diagnosis<str|None>, by<str|None>, grade<float|None>, account<str>, margin<object|None>, presence<object|None>]
  ranktrace_replay.LiveExplanation.lost.cause is one of: [delivered, below_k, dropped, replaced, never_retrieved,
    not_in_corpus, ignored, uncredited, error, unknown]
  ranktrace_replay.LiveExplanation.lost.diagnosis is one of: [not_in_corpus, deleted_evidence, edited_evidence,
    never_retrieved, index_incomplete, one_lane, cut_by_fusion, filtered, demoted, cut, below_k, ignored, uncredited,
    error, unknown]
  ranktrace_replay.LiveExplanation.lost.margin: [places<int|None>, score<float|None>, evidence<str>, sentence<str>]
  ranktrace_replay.LiveExplanation.lost.margin.evidence is one of: [recorded, rule, order]
  ranktrace_replay.LiveExplanation.lost.presence: [state<str>, sentence<str>, near<list(object)>, trace<str|None>,
    stored_as<str|None>]
  ranktrace_replay.LiveExplanation.lost.presence.near: [id<str>, difference<str>]
  ranktrace_replay.LiveExplanation.lost.presence.near.difference is one of: [case, punctuation, zeros, chunk, affix,
    typo, digits]
  ranktrace_replay.LiveExplanation.lost.presence.state is one of: [indexed, in_corpus, misspelled, not_in_corpus,
    not_indexed, unknown]
  ranktrace_replay.LiveExplanation.operators: [name<str>, kind<str>, label<str>, parent<str|None>, complete<bool>,
    error<str|None>, milliseconds<float|None>, inputs<list(object)>, output<list(object)>, size<int|None>, text<str|None>,
    present<map(int)>, dropped<map(int)>, recovered<list(str)>, unknown<list(str)>, did<str|None>]
  ranktrace_replay.LiveExplanation.operators.inputs: [operator<str|None>, size<int|None>, alternatives<list(str)>]
  ranktrace_replay.LiveExplanation.operators.output: [rank<int>, id<str>, score<float|None>]
  ranktrace_replay.LiveExplanation.probe: [operator<str>, rank<int|None>, searched<int>, ending<str>, sentence<str>]
  ranktrace_replay.LiveExplanation.probe.ending is one of: [found, depth, whole_index, ran_out, capped, fixed, failed]
  ranktrace_replay.LiveExplanation.ranking: [rank<int>, id<str>, score<float|None>]
  ranktrace_replay.LiveExplanation.remedy: [flags<list(str)|None>, rank<int|None>, delivered<bool>, kept_out_by<str|None>,
    sentence<str>]
  ranktrace_replay.Replay: [run<str|None>, without<list(str)>, set<map(any)>, summary<str>, n<int>, labels<map(int)>,
    metric<str>, delta<float|None>, effects<list(object)>, similarity<object>, latency_delta_ms<float>, cost_delta_per_1000<float>,
    reasons<map(int)>, assumes<list(str)>, hints<list(object)>, live<object|None>, audit<object|None>, queries<list(object)>,
    workers<int|None>]
  ranktrace_replay.Replay.audit: [sampled<int>, compared<int>, disagreements<list(object)>, drifted<int>, nondeterministic<list(str)>,
    withdrawn<list(str)>]
  ranktrace_replay.Replay.audit.disagreements: [query_id<str>, label<str>, offline<list(str)|None>, live<list(str)|None>,
    reason<str>]
  ranktrace_replay.Replay.audit.disagreements.label is one of: [exact, bounded, inferred, observed, not_replayable]
  ranktrace_replay.Replay.effects: [metric<str>, n<int>, before<float>, after<float|None>, low<float>, high<float>,
    delta<float|None>, delta_low<float>, delta_high<float>, interval<list(float)>, p<float>, wins<int>, losses<int>,
    ties<int>]
  ranktrace_replay.Replay.hints: [operator<str>, rule<str>, promise<str>]
  ranktrace_replay.Replay.live: [searches<int>, resumed<int>, calls<int>, calls_saved<int>, scores_saved<int>, drifted<int>,
    drift_at<map(int)>, withdrawn<list(str)>, not_reused<list(str)>]
  ranktrace_replay.Replay.queries: [query_id<str>, label<str>, ranking<list(str)|None>, before<float|None>, after<float|None>,
    low<float|None>, high<float|None>, reason<str|None>, drift<str|None>]
  ranktrace_replay.Replay.queries.label is one of: [exact, bounded, inferred, observed, not_replayable]
  ranktrace_replay.Replay.similarity: [k<int>, overlap<list(float)>, rank_biased_overlap<list(float)>]
  ranktrace_replay.Suggestions: [run<str|None>, summary<str>, metric<str>, chosen_on<int>, tested_on<int>, tried<int>,
    suggestions<list(object)>, unconfirmed<list(object)>, open<list(object)>, assumes<list(str)>, live<object|None>,
    probable<list(object)>, labels<map(int)>]
  ranktrace_replay.Suggestions.live: [searches<int>, resumed<int>, calls<int>, calls_saved<int>, scores_saved<int>,
    drifted<int>, drift_at<map(int)>, withdrawn<list(str)>, not_reused<list(str)>]
  ranktrace_replay.Suggestions.open: [goal<str>, without<list(str)>, set<map(any)>, change<str>, label<str>, effect<object>,
    latency_delta_ms<float>, cost_delta_per_1000<float>, helps<list(str)>, hurts<list(str)>, condition<str|None>,
    drifted<int>, code<str|None>]
  ranktrace_replay.Suggestions.open.effect: [metric<str>, n<int>, before<float>, after<float|None>, low<float>,
    high<float>, delta<float|None>, delta_low<float>, delta_high<float>, interval<list(float)>, p<float>, wins<int>,
    losses<int>, ties<int>]
  ranktrace_replay.Suggestions.open.label is one of: [exact, bounded, inferred, observed, not_replayable]
  ranktrace_replay.Suggestions.probable: [goal<str>, without<list(str)>, set<map(any)>, change<str>, label<str>,
    effect<object>, latency_delta_ms<float>, cost_delta_per_1000<float>, helps<list(str)>, hurts<list(str)>, condition<str|None>,
    drifted<int>, code<str|None>]
  ranktrace_replay.Suggestions.probable.effect: [metric<str>, n<int>, before<float>, after<float|None>, low<float>,
    high<float>, delta<float|None>, delta_low<float>, delta_high<float>, interval<list(float)>, p<float>, wins<int>,
    losses<int>, ties<int>]
  ranktrace_replay.Suggestions.probable.label is one of: [exact, bounded, inferred, observed, not_replayable]
  ranktrace_replay.Suggestions.suggestions: [goal<str>, without<list(str)>, set<map(any)>, change<str>, label<str>,
    effect<object>, latency_delta_ms<float>, cost_delta_per_1000<float>, helps<list(str)>, hurts<list(str)>, condition<str|None>,
    drifted<int>, code<str|None>]
  ranktrace_replay.Suggestions.suggestions.effect: [metric<str>, n<int>, before<float>, after<float|None>, low<float>,
    high<float>, delta<float|None>, delta_low<float>, delta_high<float>, interval<list(float)>, p<float>, wins<int>,
    losses<int>, ties<int>]
  ranktrace_replay.Suggestions.suggestions.label is one of: [exact, bounded, inferred, observed, not_replayable]
  ranktrace_replay.Suggestions.unconfirmed: [goal<str>, without<list(str)>, set<map(any)>, change<str>, label<str>,
    effect<object>, latency_delta_ms<float>, cost_delta_per_1000<float>, helps<list(str)>, hurts<list(str)>, condition<str|None>,
    drifted<int>, code<str|None>]
  ranktrace_replay.Suggestions.unconfirmed.effect: [metric<str>, n<int>, before<float>, after<float|None>, low<float>,
    high<float>, delta<float|None>, delta_low<float>, delta_high<float>, interval<list(float)>, p<float>, wins<int>,
    losses<int>, ties<int>]
  ranktrace_replay.Suggestions.unconfirmed.label is one of: [exact, bounded, inferred, observed, not_replayable]
  ranktrace_replay.Traffic(): [service=None, pipeline=None, version=None, since=None, until=None, limit=None]
  ranktrace_replay.attribute(): [1.source!, metric=None, by=(), live=False, code=None, ray=None, db=None, progress=None,
    return<ranktrace_replay.Attribution>]
  ranktrace_replay.explain_live(): [1.run=None, 2.query=None, trace=None, doc=None, k=None, corpus=None, depth=None,
    code=None, db=None, return<ranktrace_replay.LiveExplanation>]
  ranktrace_replay.replay(): [1.source!, without=(), set=None, metrics=None, only=None, live=False, audit=0, code=None,
    ray=None, db=None, progress=None, return<ranktrace_replay.Replay>]
  ranktrace_replay.suggest(): [1.source!, metric=None, margin=0.02, live=False, code=None, db=None, progress=None,
    return<ranktrace_replay.Suggestions>]
tables:
  Report.misses: [query_id<string>, doc_id<string>, grade<double>, diagnosis<string>, operator<string>, by<string>,
    rank<int64>]
  Report.operators: [operator<string>, kind<string>, n<int64>, ndcg@10<double>, recall@all<double>, candidates<double>,
    lost<int64>, p50_ms<double>, p95_ms<double>, p99_ms<double>, cost_per_1000<double>, failed<int64>, unknown<int64>,
    did<string>]
  Report.queries: [query_id<string>, query<string>, ndcg@10<double>, returned<int64>, milliseconds<double>, cost<double>,
    attempts<int64>, error<string>, trace<string>]
  Report.rankings: [query_id<string>, rank<int64>, doc_id<string>, score<double>, grade<double>]
  SQL view candidates: [trace<VARCHAR>, time<TIMESTAMP>, service<VARCHAR>, pipeline<VARCHAR>, position<SMALLINT>,
    operator<VARCHAR>, call<VARCHAR>, kind<VARCHAR>, rank<BIGINT>, document<VARCHAR>, score<DOUBLE>, run<VARCHAR>,
    query_id<VARCHAR>]
  SQL view feedback: [trace<VARCHAR>, time<TIMESTAMP>, document<VARCHAR>, kind<VARCHAR>, grade<DOUBLE>]
  SQL view operators: [trace<VARCHAR>, time<TIMESTAMP>, service<VARCHAR>, pipeline<VARCHAR>, position<SMALLINT>,
    operator<VARCHAR>, call<VARCHAR>, kind<VARCHAR>, parent<SMALLINT>, milliseconds<DOUBLE>, received<BIGINT>, returned<BIGINT>,
    dropped<BIGINT>, complete<BOOLEAN>, error<VARCHAR>, text<VARCHAR>, run<VARCHAR>, query_id<VARCHAR>]
  SQL view searches: [trace<VARCHAR>, time<TIMESTAMP>, service<VARCHAR>, pipeline<VARCHAR>, query<VARCHAR>, milliseconds<DOUBLE>,
    returned<BIGINT>, operators<SMALLINT>, complete<BOOLEAN>, error<VARCHAR>, version<VARCHAR>, corpus<VARCHAR>,
    index<VARCHAR>, model<VARCHAR>, metadata<JSON>, run<VARCHAR>, query_id<VARCHAR>, otel_trace_id<VARCHAR>]
  list_runs(): [run<string>, name<string>, 'created<timestamp[s, tz=UTC]>', n<int64>, failed<int64>, ndcg@10<double>,
    p50_ms<double>, p95_ms<double>, cost_per_1000<double>, labels<string>, 'tags<list<item: string>>', notes<string>]
