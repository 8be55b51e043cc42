# Set the image and Kafka's address, and create the secrets mvt-api-key and mvt-console-key first; see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - learner.yaml
  - worker.yaml
  - console.yaml
  # To read a shop's own topics, put sources.toml in this folder, and uncomment this and mvt-sources below:
  # - ingest.yaml
images:
  - name: mvt-stream
    newName: registry.example.com/mvt-stream
    newTag: 0.1.0
configMapGenerator:
  - name: mvt-settings
    literals:
      - MVT_BOOTSTRAP_SERVERS=kafka:9092
      # For TLS or SASL, put this file and its certificates in the secret mvt-kafka:
      # - MVT_KAFKA_CONFIG=/etc/kafka/client.properties
      # For Avro or Protobuf:
      # - MVT_SCHEMA_REGISTRY=http://schema-registry:8081
  # - name: mvt-sources
  #   files: [sources.toml]
