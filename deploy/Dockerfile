# From the repository's root: docker build -f deploy/Dockerfile -t ranktrace .
FROM python:3.11-slim

RUN --mount=type=bind,target=/source pip install --no-cache-dir '/source[grpc,segments]' \
    && useradd --create-home --uid 10001 ranktrace \
    && install --directory --owner ranktrace /data

USER 10001
WORKDIR /data
EXPOSE 4318
ENTRYPOINT ["ranktrace"]
CMD ["serve", "--host", "0.0.0.0", "--db", "/data/traces.duckdb"]
