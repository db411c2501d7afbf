# A Hugging Face model id, or a folder that every pod mounts. Required.
model: ""
# An image built from deploy/Dockerfile.rocm, with its tag or digest. Required.
image: ""
# GPUs that share one copy of the model.
tensorParallelSize: 1
# Copies of the model behind the one Service.
dataParallelSize: 1
# The most GPUs to take on one node. A node's GPUs go to a single pod, so that RCCL can use peer-to-peer.
gpusPerNode: 8

# Any other setting of `paceline serve`, such as {max_model_len: 8192, served_model_name: chat}.
settings: {}

# The key that clients must send. Give it here, or name a Secret that holds it under `secretKey`.
apiKey:
  value: ""
  existingSecret: ""
  secretKey: api-key
# The Hugging Face token for gated models, in the same two ways.
hubToken:
  value: ""
  existingSecret: ""
  secretKey: hub-token

# Downloaded models and compiled kernels.
cache:
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}. By default an emptyDir,
  # which downloads the model again at every restart.
  volume: {}
  mountPath: /cache

# Time allowed for downloading and loading the model, and for a lost worker pod's replacement to arrive.
startupTimeoutSeconds: 3600
# Time that running requests get to finish when the service stops.
drainTimeoutSeconds: 30
# Restarts over the release's whole life. KubeRay never resets the count.
backoffLimit: 1000000

# The version of Ray in the image.
rayVersion: "2.61.0"
imagePullPolicy: IfNotPresent
imagePullSecrets: []
serviceAccountName: ""
# These four apply to the head and the workers alike.
env: []
volumes: []
volumeMounts: []
podAnnotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]

# The head runs the HTTP server and the schedulers, and needs no GPU.
head:
  resources:
    requests: {cpu: 4, memory: 8Gi}
    limits: {memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  # Partitioned GPUs have other names, such as amd.com/cpx_nps4.
  gpuResourceName: amd.com/gpu
  # The hosts' numeric ids of the groups that own /dev/kfd and /dev/dri: see `getent group render video`.
  renderGroupIds: [44, 109, 110]
  # Of one pod. By default 2 cores and 16 GiB for each GPU, and as much again for Ray. The GPU limit is added.
  resources: {}
  shmSize: 8Gi
  hostIPC: false
  nodeSelector: {}
  # A taint named after gpuResourceName is always tolerated.
  tolerations: []
  affinity: {}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# Needs an API key.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations: {}

# Closes every port but the API's to pods outside this release. Outgoing traffic stays open.
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call the API, Prometheus and the ingress controller included. By default anyone.
  clients: []
  # The KubeRay operator, which submits and watches the job.
  operator:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Every pod is needed to serve, so the budget refuses all voluntary evictions.
podDisruptionBudget:
  enabled: true
