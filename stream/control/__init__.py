"""The commands that change experiments, and what they read from Kafka."""
