"""The worker: HTTP and OFREP over the client's link to Kafka."""
