# A 32B model across 2 x MI210.
model: Qwen/Qwen3-32B
image: registry.example.com/paceline:0.1.0
tensorParallelSize: 2
gpusPerNode: 2
worker:
  nodeSelector:
    amd.com/gpu.device-id: "740f"
