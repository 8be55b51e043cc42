"""The learner on Kafka: it leads its group, reads events, and commits what follows from them."""
