"""What is stored in Kafka, with a decoder for each version."""
