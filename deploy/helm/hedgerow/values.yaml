# Build the repository's Dockerfile, and push it where the cluster can pull it. The tag defaults to the chart's version.
image:
  repository: hedgerow
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

user: 1000

server:
  # The Secret with the server's folder: kubectl create secret generic hedgerow-server --from-file=credentials/server
  secret: hedgerow-server
  # The run's folder on the volume. It is resumed after a restart or an upgrade, so give a new run a new name.
  run: run
  # Any of Hedgerow's settings, such as {rounds: 200, compression: auto}.
  settings: {}
  # A schema's text, for clients with their own data: --set-file server.schema=schema.json
  schema: ""
  args: []
  env: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  storage:
    size: 10Gi
    className: ""
    existingClaim: ""

service:
  # LoadBalancer or NodePort reaches clients outside the cluster. A proxy must pass TLS through as it is.
  type: ClusterIP
  port: 9092
  annotations: {}

# Clients to run in the cluster, each like this. Only the secret, made from its credential.json, is required.
#   - secret: hedgerow-client-0
#     dataClaim: north          # mounted at /site, read-only
#     args: [--data, /site/patients.csv]
#     resources: {}
clients: []

# Each client's volume, which keeps its renewed credential, privacy budget and downloads.
clientStorage:
  size: 1Gi
  className: ""
