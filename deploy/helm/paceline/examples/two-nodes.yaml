# One copy of a 405B model across two nodes of 8 GPUs. Every layer crosses the network, so it must be fast.
model: meta-llama/Llama-3.1-405B-Instruct
image: registry.example.com/paceline:0.1.0
tensorParallelSize: 16
gpusPerNode: 8
startupTimeoutSeconds: 14400
apiKey:
  existingSecret: paceline-keys
hubToken:
  existingSecret: paceline-keys
cache:
  volume:
    persistentVolumeClaim: {claimName: paceline-cache}
env:
  - {name: NCCL_SOCKET_IFNAME, value: eth0}
  - {name: GLOO_SOCKET_IFNAME, value: eth0}
networkPolicy:
  enabled: true
