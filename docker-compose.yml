# One server and 20 clients, of which the first five attack. docs/deployment.md lists the variables.

x-hedgerow: &hedgerow
  image: ${HEDGEROW_IMAGE:-hedgerow:local}
  entrypoint: [sh, /opt/hedgerow/compose.sh]
  user: "${HEDGEROW_UID:-1000}"
  environment:
    PRESET: ${HEDGEROW_PRESET:-}
    DATASET: ${HEDGEROW_DATASET:-}
    STRATEGY: ${HEDGEROW_STRATEGY:-}
    ATTACK: ${HEDGEROW_ATTACK:-ipm:epsilon=100}
    BYZANTINE: ${HEDGEROW_BYZANTINE:-5}
    ROUNDS: ${HEDGEROW_ROUNDS:-}
    OPTIONS: ${HEDGEROW_OPTIONS:-}
    OWNER: ${HEDGEROW_UID:-1000}

x-data: &data ${HEDGEROW_DATA:-data}:/data:ro
x-results: &results ${HEDGEROW_RESULTS:-./results}:/results

x-client: &client
  <<: *hedgerow
  command: client
  depends_on:
    server: {condition: service_healthy}

services:
  # Runs once before the others: enrols the clients, fetches the data and makes the run's folder.
  setup:
    <<: *hedgerow
    build:
      context: .
      args:
        BASE_IMAGE: ${HEDGEROW_BASE_IMAGE:-python:3.12-slim}
        TORCH: ${HEDGEROW_TORCH-torch}
        EXTRAS: ${HEDGEROW_EXTRAS:-server}
    command: setup
    # Docker creates volumes and host folders as root, and only root can hand them over.
    user: root
    volumes:
      - *results
      - ${HEDGEROW_DATA:-data}:/data
      - authority:/credentials/authority
      - server:/credentials/server
      - client-0:/credentials/client-0
      - client-1:/credentials/client-1
      - client-2:/credentials/client-2
      - client-3:/credentials/client-3
      - client-4:/credentials/client-4
      - client-5:/credentials/client-5
      - client-6:/credentials/client-6
      - client-7:/credentials/client-7
      - client-8:/credentials/client-8
      - client-9:/credentials/client-9
      - client-10:/credentials/client-10
      - client-11:/credentials/client-11
      - client-12:/credentials/client-12
      - client-13:/credentials/client-13
      - client-14:/credentials/client-14
      - client-15:/credentials/client-15
      - client-16:/credentials/client-16
      - client-17:/credentials/client-17
      - client-18:/credentials/client-18
      - client-19:/credentials/client-19

  server:
    <<: *hedgerow
    command: server
    volumes: [*results, *data, "server:/credential:ro"]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -S, -c, "import socket; socket.create_connection(('127.0.0.1', 9092))"]
      interval: 3s
      start_period: 5m

  client-0: {<<: *client, volumes: [*data, "client-0:/credential:ro"]}
  client-1: {<<: *client, volumes: [*data, "client-1:/credential:ro"]}
  client-2: {<<: *client, volumes: [*data, "client-2:/credential:ro"]}
  client-3: {<<: *client, volumes: [*data, "client-3:/credential:ro"]}
  client-4: {<<: *client, volumes: [*data, "client-4:/credential:ro"]}
  client-5: {<<: *client, volumes: [*data, "client-5:/credential:ro"]}
  client-6: {<<: *client, volumes: [*data, "client-6:/credential:ro"]}
  client-7: {<<: *client, volumes: [*data, "client-7:/credential:ro"]}
  client-8: {<<: *client, volumes: [*data, "client-8:/credential:ro"]}
  client-9: {<<: *client, volumes: [*data, "client-9:/credential:ro"]}
  client-10: {<<: *client, volumes: [*data, "client-10:/credential:ro"]}
  client-11: {<<: *client, volumes: [*data, "client-11:/credential:ro"]}
  client-12: {<<: *client, volumes: [*data, "client-12:/credential:ro"]}
  client-13: {<<: *client, volumes: [*data, "client-13:/credential:ro"]}
  client-14: {<<: *client, volumes: [*data, "client-14:/credential:ro"]}
  client-15: {<<: *client, volumes: [*data, "client-15:/credential:ro"]}
  client-16: {<<: *client, volumes: [*data, "client-16:/credential:ro"]}
  client-17: {<<: *client, volumes: [*data, "client-17:/credential:ro"]}
  client-18: {<<: *client, volumes: [*data, "client-18:/credential:ro"]}
  client-19: {<<: *client, volumes: [*data, "client-19:/credential:ro"]}

volumes:
  data:
  authority:
  server:
  client-0:
  client-1:
  client-2:
  client-3:
  client-4:
  client-5:
  client-6:
  client-7:
  client-8:
  client-9:
  client-10:
  client-11:
  client-12:
  client-13:
  client-14:
  client-15:
  client-16:
  client-17:
  client-18:
  client-19:
