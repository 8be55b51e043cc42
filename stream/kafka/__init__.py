"""Transport only: clients, topics, logs and transactions. Nothing else imports confluent_kafka."""
