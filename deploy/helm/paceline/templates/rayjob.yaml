{{- define "paceline.jobSpec" -}}
{{- $numPods := include "paceline.numWorkerPods" . -}}
# The operator submits the job itself, once every pod is ready: no submitter pod that could be evicted.
submissionMode: HTTPMode
jobId: paceline
entrypoint: {{ include "paceline.entrypoint" . | quote }}
runtimeEnvYAML: |
  env_vars:
    RAY_JOB_STOP_WAIT_TIME_S: "{{ add .Values.drainTimeoutSeconds 15 }}"
backoffLimit: {{ int .Values.backoffLimit }}
shutdownAfterJobFinishes: true
rayClusterSpec:
  rayVersion: {{ quote .Values.rayVersion }}
  authOptions:
    mode: token
  headGroupSpec:
    # Paceline keeps nothing in Ray's object store, which would otherwise take 30% of the memory.
    rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: "200000000"}
    template:
      {{- include "paceline.headPod" . | nindent 6 }}
  workerGroupSpecs:
    - groupName: gpu
      replicas: {{ $numPods }}
      minReplicas: {{ $numPods }}
      maxReplicas: {{ $numPods }}
      # KubeRay counts GPUs by itself only if the resource's name ends in "gpu".
      rayStartParams: {num-gpus: {{ include "paceline.gpusPerPod" . | quote }}, object-store-memory: "200000000"}
      template:
        {{- include "paceline.workerPod" . | nindent 8 }}
{{- end }}

{{- $spec := include "paceline.jobSpec" . }}
{{- $hash := list (fromYaml $spec) .Values.apiKey.value .Values.hubToken.value | toJson | sha256sum | trunc 8 -}}
apiVersion: ray.io/v1
kind: RayJob
metadata:
  # KubeRay ignores edits to a running job, so a changed job gets a new name. It allows 47 characters.
  name: {{ include "paceline.name" . | trunc 38 | trimSuffix "-" }}-{{ $hash }}
  labels:
    {{- include "paceline.labels" . | nindent 4 }}
spec:
  {{- $spec | nindent 2 }}
