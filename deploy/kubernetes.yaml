# A byteps job with one rank in each pod. Put in your image and command, then:
#
#   openssl rand -hex 16 | kubectl create secret generic byteps --from-file=token=/dev/stdin
#   kubectl apply -f kubernetes.yaml
#
# The number of ranks is written three times, and so is that of servers: see "ranks" and "servers".
apiVersion: v1
kind: ConfigMap
metadata:
  name: byteps
data:
  BYTEPS_SIZE: "2" # ranks
  BYTEPS_NUM_SERVERS: "0" # servers
  BYTEPS_COORDINATOR: byteps-0.byteps:29400 # JOB-0.SERVICE, the pod of rank 0
---
# Gives the ranks' pods their names in DNS.
apiVersion: v1
kind: Service
metadata:
  name: byteps
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: byteps
    app.kubernetes.io/component: rank
---
apiVersion: batch/v1
kind: Job
metadata:
  name: byteps
spec:
  completionMode: Indexed # sets JOB_COMPLETION_INDEX, which is the rank
  completions: 2 # ranks
  parallelism: 2 # ranks
  backoffLimit: 0 # a new pod cannot join a job that has failed
  template:
    metadata:
      labels:
        app.kubernetes.io/name: byteps
        app.kubernetes.io/component: rank
    spec:
      subdomain: byteps
      terminationGracePeriodSeconds: 30 # the time in which to save after SIGTERM
      restartPolicy: Never
      # Otherwise a Service whose name starts with "byteps" could add BYTEPS_* variables.
      enableServiceLinks: false
      containers:
        - name: rank
          image: your-image
          command: [byteps, bench, --sizes, 1M]
          envFrom:
            - configMapRef: { name: byteps }
          env:
            - name: BYTEPS_TOKEN
              valueFrom:
                secretKeyRef: { name: byteps, key: token }
          # resources:
          #   limits: { nvidia.com/gpu: 1 }
---
# Server hosts. With 0, this Job starts no pod.
apiVersion: batch/v1
kind: Job
metadata:
  name: byteps-servers
spec:
  completions: 0 # servers
  parallelism: 0 # servers
  backoffLimit: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: byteps
        app.kubernetes.io/component: server
    spec:
      terminationGracePeriodSeconds: 30 # at least that of the ranks, which need the servers to save
      restartPolicy: Never
      enableServiceLinks: false
      # A server helps by adding a link, so it should have a node without ranks or other servers.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: byteps
      containers:
        - name: server
          image: your-image
          command: [byteps, server]
          envFrom:
            - configMapRef: { name: byteps }
          env:
            - name: BYTEPS_TOKEN
              valueFrom:
                secretKeyRef: { name: byteps, key: token }
