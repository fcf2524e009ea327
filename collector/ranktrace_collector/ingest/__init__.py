"""From OTLP requests and files to checked spans and whole traces."""
