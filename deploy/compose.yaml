# Two collectors behind nginx, a compactor and an explorer, on a bucket of SeaweedFS's. docs/collector.md explains it.
name: ranktrace

x-keys: &keys
  AWS_ACCESS_KEY_ID: ranktrace
  AWS_SECRET_ACCESS_KEY: ${BUCKET_SECRET:?choose a secret for the bucket}

x-ranktrace: &ranktrace
  build: {context: .., dockerfile: deploy/Dockerfile}
  # Until the bucket answers, each of them exits and is started again.
  restart: unless-stopped
  depends_on: [bucket]
  environment:
    <<: *keys
    AWS_ENDPOINT_URL: http://bucket:8333
    AWS_REGION: us-east-1
    RANKTRACE_INGEST_TOKEN: ${RANKTRACE_INGEST_TOKEN:?choose a token for senders}
    RANKTRACE_READ_TOKEN: ${RANKTRACE_READ_TOKEN:?choose a token for readers}

x-collector: &collector
  <<: *ranktrace
  command: serve --db s3://traces/production --host 0.0.0.0

services:
  bucket:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -s3 -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
    restart: unless-stopped
    environment: *keys
    volumes: [bucket:/data]

  collector-1: *collector
  collector-2: *collector

  balancer:
    image: nginx:stable
    restart: unless-stopped
    depends_on: [collector-1, collector-2]
    ports: ["127.0.0.1:4318:4318"]
    volumes: [./nginx.conf:/etc/nginx/conf.d/default.conf:ro]

  compactor:
    <<: *ranktrace
    command: compact --db s3://traces/production --every 1m

  explorer:
    <<: *ranktrace
    command: serve --db s3://traces/production --host 0.0.0.0 --max-age 30d --memory 2GB
    ports: ["127.0.0.1:4319:4318"]

volumes:
  bucket:
