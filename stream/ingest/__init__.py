"""Turns the events that a shop already has on Kafka into impressions, conversions and aliases."""
