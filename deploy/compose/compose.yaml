# Three nodes on one host. From the root of the checkout:
#
#   scripts/make-secrets deploy/compose/secrets embank-a embank-b embank-c localhost
#   chmod g+r deploy/compose/secrets/node/* && sudo chgrp 7400 deploy/compose/secrets/node/*
#   docker build -f deploy/Dockerfile -t embank:0.1.0 .
#   docker compose -f deploy/compose/compose.yaml up --wait
#
# Clients join the network "embank", where the nodes' names resolve.
# This has not run under Docker. docs/deployment.md says what has been tested.
name: embank

x-node: &node
  image: embank:0.1.0
  # It is built here. An image of that name in a registry would be a stranger's.
  pull_policy: never
  restart: unless-stopped
  # A stop writes a checkpoint.
  stop_grace_period: 30m
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    nofile: 65536
  # The default would let each node take most of the host.
  mem_limit: ${EMBANK_NODE_MEMORY:-4g}
  configs:
    - source: embank.toml
      target: /etc/embank/embank.toml
  secrets: [token, read-token, ca.pem, node.pem, node.key]
  # For `docker compose exec embank-a embank status embank-a:7400`.
  environment:
    EMBANK_TOKEN_FILE: /run/secrets/token
    EMBANK_CA_FILE: /run/secrets/ca.pem

services:
  embank-a:
    <<: *node
    command: [serve, /etc/embank/embank.toml, --node, a]
    volumes: ["a:/var/lib/embank", "checkpoints:/srv/embank"]
    # The status page, at https://localhost:7402.
    ports: ["127.0.0.1:7402:7402"]
  embank-b:
    <<: *node
    command: [serve, /etc/embank/embank.toml, --node, b]
    volumes: ["b:/var/lib/embank", "checkpoints:/srv/embank"]
  embank-c:
    <<: *node
    command: [serve, /etc/embank/embank.toml, --node, c]
    volumes: ["c:/var/lib/embank", "checkpoints:/srv/embank"]

networks:
  default:
    name: embank

volumes:
  a:
  b:
  c:
  checkpoints:

configs:
  embank.toml:
    file: embank.toml

secrets:
  token:
    file: secrets/node/token
  read-token:
    file: secrets/node/read-token
  ca.pem:
    file: secrets/node/ca.pem
  node.pem:
    file: secrets/node/node.pem
  node.key:
    file: secrets/node/node.key
