# A 32B model across 2 x Radeon PRO W7900. For a model that fits one card, prefer dataParallelSize: 2.
model: Qwen/Qwen3-32B
image: registry.example.com/paceline:0.1.0
tensorParallelSize: 2
gpusPerNode: 2
settings:
  max_model_len: 16384
# Peer-to-peer between Radeon cards has been reported to hang. Remove this if it works on your hosts.
env:
  - {name: NCCL_P2P_DISABLE, value: "1"}
worker:
  nodeSelector:
    amd.com/gpu.device-id: "7448"
