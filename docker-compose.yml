# One server and, by default, 20 clients of which the first five attack. docs/deployment.md lists the variables.

x-hedgerow: &hedgerow
  image: ${HEDGEROW_IMAGE:-hedgerow:local}
  entrypoint: [sh, /opt/hedgerow/compose.sh]
  working_dir: /code
  environment:
    CLIENTS: ${HEDGEROW_CLIENTS:-20}
    PRESET: ${HEDGEROW_PRESET:-}
    DATASET: ${HEDGEROW_DATASET:-}
    SITES: ${HEDGEROW_SITES:-}
    MODEL: ${HEDGEROW_MODEL:-}
    STRATEGY: ${HEDGEROW_STRATEGY:-}
    ATTACK: ${HEDGEROW_ATTACK:-}
    BYZANTINE: ${HEDGEROW_BYZANTINE:-}
    ROUNDS: ${HEDGEROW_ROUNDS:-}
    OPTIONS: ${HEDGEROW_OPTIONS:-}
    OWNER: ${HEDGEROW_UID:-1000}

x-data: &data ${HEDGEROW_DATA:-data}:/data:ro
x-sites: &sites ${HEDGEROW_SITES:-nothing}:/sites:ro
x-code: &code ${HEDGEROW_CODE:-nothing}:/code:ro
x-results: &results ${HEDGEROW_RESULTS:-./results}:/results

services:
  # Runs once before the others: enrols the clients, fetches the data and makes the run's folder.
  setup:
    <<: *hedgerow
    build:
      context: .
      args:
        BASE_IMAGE: ${HEDGEROW_BASE_IMAGE:-python:3.12-slim}
        TORCH: ${HEDGEROW_TORCH-cpu}
        EXTRAS: ${HEDGEROW_EXTRAS:-server}
    command: setup
    # Docker creates volumes and host folders as root, and only root can hand them over.
    user: "0"
    volumes:
      - *results
      - *sites
      - *code
      - ${HEDGEROW_DATA:-data}:/data
      - clients:/credentials
      - authority:/credentials/authority
      - server:/credentials/server

  server:
    <<: *hedgerow
    command: server
    user: "${HEDGEROW_UID:-1000}"
    volumes: [*results, *data, *code, "server:/credential"]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -S, -c, "import socket; socket.create_connection(('127.0.0.1', 9092))"]
      interval: 3s
      start_period: 5m

  client:
    <<: *hedgerow
    command: client
    deploy:
      replicas: ${HEDGEROW_CLIENTS:-20}
    # Root only takes a free id. The client then runs as OWNER, in the one group that can open that id's credential.
    user: "0"
    cap_drop: [ALL]
    cap_add: [SETUID, SETGID]
    security_opt: [no-new-privileges]
    volumes: [*data, *sites, *code, "clients:/credentials"]
    depends_on:
      server: {condition: service_healthy}

volumes:
  data:
  nothing:
  authority:
  server:
  clients:
