"""The worker: decisions and events over HTTP and OFREP."""
